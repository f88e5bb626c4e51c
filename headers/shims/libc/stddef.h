/* The parser only has to know that these names are types: cffi supplies their definitions. */
#pragma once
typedef unsigned long size_t;
