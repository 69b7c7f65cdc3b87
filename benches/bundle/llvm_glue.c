// What CubeCL's build script would compile against LLVM's headers, written on LLVM's C API so that
// the shared library alone is enough.

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef void *Ref;
enum { LINK_ONCE_ODR = 3 };

Ref LLVMCreateMemoryBufferWithMemoryRange(const char *, size_t, const char *, int);
void LLVMDisposeMemoryBuffer(Ref);
Ref LLVMGetModuleContext(Ref);
int LLVMParseBitcodeInContext2(Ref, Ref, Ref *);
Ref LLVMGetFirstFunction(Ref);
Ref LLVMGetNextFunction(Ref);
int LLVMIsDeclaration(Ref);
int LLVMGetLinkage(Ref);
void LLVMSetLinkage(Ref, int);
int LLVMLinkModules2(Ref, Ref);
void LLVMParseCommandLineOptions(int, const char *const *, const char *);
void LLVMInitializeX86TargetInfo(void), LLVMInitializeX86Target(void), LLVMInitializeX86TargetMC(void);
void LLVMInitializeX86AsmPrinter(void), LLVMInitializeX86AsmParser(void), LLVMInitializeX86Disassembler(void);

char *cubecl_link_device_bitcode(Ref module, const char *bitcode, size_t len) {
    Ref library, buffer = LLVMCreateMemoryBufferWithMemoryRange(bitcode, len, "libdevice", 0);
    int failed = LLVMParseBitcodeInContext2(LLVMGetModuleContext(module), buffer, &library);
    LLVMDisposeMemoryBuffer(buffer);
    if (failed) return strdup("the device library is not bitcode");
    // The linker takes such a function only if the kernel calls it.
    for (Ref function = LLVMGetFirstFunction(library); function; function = LLVMGetNextFunction(function))
        if (!LLVMIsDeclaration(function) && LLVMGetLinkage(function) == 0) LLVMSetLinkage(function, LINK_ONCE_ODR);
    return LLVMLinkModules2(module, library) ? strdup("the device library does not link") : NULL;
}

void cubecl_free_message(char *message) { free(message); }

bool cubecl_set_llvm_option(const char *name, const char *value) {
    char option[256];
    snprintf(option, sizeof option, "-%s=%s", name, value);
    LLVMParseCommandLineOptions(2, (const char *[]){"cubecl", option}, "");
    return true;
}

int LLVM_InitializeNativeTarget(void) {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    return 0;
}

int LLVM_InitializeNativeAsmPrinter(void) {
    LLVMInitializeX86AsmPrinter();
    return 0;
}

int LLVM_InitializeNativeAsmParser(void) {
    LLVMInitializeX86AsmParser();
    return 0;
}

int LLVM_InitializeNativeDisassembler(void) {
    LLVMInitializeX86Disassembler();
    return 0;
}
