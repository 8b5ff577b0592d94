// Stands in for each vendor library that the back ends load, as far as finding and choosing them goes.
//
// VERSION is what the library reports. DEVICES lists cards as {name, architecture, multiprocessors,
// integrated}, and ARCHS the numbers of NVRTC's targets. Every other function fails.

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#ifndef DEVICES
#define DEVICES
#endif
#ifndef ARCHS
#define ARCHS 90
#endif

static const struct { const char *name, *arch; int multiprocessors, integrated; } devices[] = {DEVICES};
static const int archs[] = {ARCHS};
#define COUNT(array) (int)(sizeof array / sizeof *array)

#if defined(HIP)

int hipInit(unsigned flags) { return 0; }
int hipRuntimeGetVersion(int* version) { return *version = VERSION, 0; }
int hipGetDeviceCount(int* count) { return *count = COUNT(devices), 0; }
int hipDeviceGetName(char* name, int size, int device) { return strcpy(name, devices[device].name), 0; }
int hipGetDevicePropertiesR0600(char* to, int device) { return strcpy(to + 1160, devices[device].arch), 0; }
const char* hipGetErrorString(int status) { return "a stand-in runs nothing"; }

int hipDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 63 ? devices[device].multiprocessors : attribute == 16 ? devices[device].integrated : 32;
  return 0;
}

#elif defined(COMGR)

int amd_comgr_get_isa_count(size_t* count) { return *count = 2, 0; }

int amd_comgr_get_isa_name(size_t index, const char** name) {
  return *name = index ? "amdgcn-amd-amdhsa--gfx1100" : "amdgcn-amd-amdhsa--gfx1036", 0;
}

#elif defined(HIPRTC)

const char* hiprtcGetErrorString(int status) { return "a stand-in compiles nothing"; }

#elif defined(CUDA)

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuDeviceGetCount(int* count) { return *count = COUNT(devices), 0; }
int cuDeviceGetName(char* name, int size, int device) { return strcpy(name, devices[device].name), 0; }
int cuDevicePrimaryCtxRetain(size_t* context, int device) { return *context = device + 1, 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const char* digits = devices[device].arch + strlen("sm_");
  switch (attribute) {
    case 16: return *value = devices[device].multiprocessors, 0;
    case 18: return *value = devices[device].integrated, 0;
    case 75: return *value = digits[0] - '0', 0;
    case 76: return *value = digits[1] - '0', 0;
    default: return *value = 32, 0;
  }
}

#elif defined(NVRTC)

int nvrtcVersion(int* major, int* minor) { return *major = VERSION, *minor = 0, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = COUNT(archs), 0; }
int nvrtcGetSupportedArchs(int* to) { return memcpy(to, archs, sizeof archs), 0; }
int nvrtcCreateProgram() { return 0; }
const char* nvrtcGetErrorString(int status) { return "failed to open libnvrtc-builtins"; }

// Like the real one, it asks the loader for its built-ins by name alone.
int nvrtcCompileProgram() {
  char name[64];
  sprintf(name, "libnvrtc-builtins.so.%d.0", VERSION);
  return dlopen(name, RTLD_LAZY) ? 0 : 7;
}

// The code says which release made it.
int nvrtcGetCUBINSize(void* program, size_t* size) { return *size = strlen(".version 00"), 0; }
int nvrtcGetCUBIN(void* program, char* code) { return sprintf(code, ".version %d", VERSION), 0; }

#elif defined(BLAS)

int version() { return VERSION; }

#endif
