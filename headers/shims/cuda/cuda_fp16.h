/* Only C++ declarations use half precision types. */
