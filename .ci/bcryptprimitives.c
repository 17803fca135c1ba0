// The one function of Windows's bcryptprimitives.dll that Rust calls, by way of an older one.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *data, SIZE_T bytes) {
    return bytes <= MAXDWORD && RtlGenRandom(data, (ULONG)bytes);
}
