// dxc FILE...: compiles HLSL compute shaders with the dxcompiler.dll beside it, as wgpu would.
//
// MinGW has no dxcapi.h, so each interface is declared here, up to the last method that is called.

#include <stdio.h>
#include <windows.h>

#define INTERFACE_OF(methods) \
    struct { const struct { void *unknown[3]; methods } *table; }

typedef struct { const void *text; SIZE_T size; UINT encoding; } Source;
typedef INTERFACE_OF(const char *(*text)(void *); SIZE_T (*size)(void *);) Blob;
typedef INTERFACE_OF(
    HRESULT (*status)(void *, HRESULT *);
    void *code;
    HRESULT (*errors)(void *, Blob **);) Result;
typedef INTERFACE_OF(
    HRESULT (*compile)(void *, const Source *, LPCWSTR *, UINT32, void *, REFIID, Result **);) Compiler;
typedef HRESULT Create(REFCLSID, REFIID, Compiler **);

static const GUID DXC_COMPILER = {0x73e22d93, 0xe6ce, 0x47f3, {0xb5, 0xbf, 0xf0, 0x66, 0x4f, 0x39, 0xc1, 0xb0}};
static const GUID COMPILER_3 = {0x228b4687, 0x5a6a, 0x4730, {0x90, 0x0c, 0x97, 0x02, 0xb2, 0x20, 0x3f, 0x54}};
static const GUID RESULT = {0x58346cda, 0xdde7, 0x4497, {0x94, 0x61, 0x6f, 0x87, 0xaf, 0x5e, 0x06, 0x59}};

static LPCWSTR ARGUMENTS[] = {
    L"-E", L"main", L"-T", L"cs_6_6", L"-HV", L"2018", L"-no-warnings", L"-Ges", L"-enable-16bit-types",
};

static BOOL compiles(Compiler *compiler, const char *path) {
    static char text[64 << 20];
    FILE *file = fopen(path, "rb");
    if (!file) {
        perror(path);
        return FALSE;
    }
    Source source = {text, fread(text, 1, sizeof text, file), CP_UTF8};
    fclose(file);

    Result *result;
    Blob *errors;
    HRESULT status = compiler->table->compile(
        compiler, &source, ARGUMENTS, ARRAYSIZE(ARGUMENTS), NULL, &RESULT, &result);
    if (FAILED(status) || FAILED(result->table->status(result, &status))) {
        printf("%s: DXC gave no result\n", path);
        return FALSE;
    }
    if (FAILED(status) && SUCCEEDED(result->table->errors(result, &errors))) {
        printf("%s: %.*s\n", path, (int)errors->table->size(errors), errors->table->text(errors));
    }
    return SUCCEEDED(status);
}

int main(int count, char **paths) {
    Create *create = (Create *)GetProcAddress(LoadLibraryA("dxcompiler.dll"), "DxcCreateInstance");
    Compiler *compiler;
    if (!create || FAILED(create(&DXC_COMPILER, &COMPILER_3, &compiler))) {
        puts("dxcompiler.dll did not load");
        return 1;
    }
    int passed = 0;
    for (int at = 1; at < count; at++) {
        passed += compiles(compiler, paths[at]);
    }
    printf("%d passed, %d failed\n", passed, count - 1 - passed);
    return passed == 0 || passed < count - 1;
}
