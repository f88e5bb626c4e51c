/* No bound function takes these types, so their layout does not matter. */
#pragma once
typedef struct cuComplex cuComplex;
typedef struct cuDoubleComplex cuDoubleComplex;
