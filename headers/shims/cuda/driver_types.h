/* Stands in for the CUDA runtime's header, of which the libraries' interfaces use only this. */
#pragma once
#include <stddef.h>
#define __host__
#define __device__
typedef struct CUstream_st* cudaStream_t;
