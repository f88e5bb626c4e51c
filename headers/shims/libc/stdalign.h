#pragma once
#define alignas(bytes) _Alignas(bytes)
