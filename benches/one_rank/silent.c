// An RCCL or NCCL whose every call succeeds and does nothing, so that one rank can run by itself.

int ncclGetVersion(int* version) { return *version = 22203, 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(ncclGetUniqueId)
SUCCEEDS(ncclCommInitRank)
SUCCEEDS(ncclAllReduce)
SUCCEEDS(ncclAllGather)
SUCCEEDS(ncclBroadcast)
SUCCEEDS(ncclCommGetAsyncError)
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclGetErrorString)
SUCCEEDS(ncclGetLastError)
