// Stands in for RCCL and NCCL between CPU devices: processes add up their buffers in a shared file,
// which lies in the folder STAND_IN_FOLDER.
//
// As between GPUs on one machine, nothing tells a rank that another has died. Unlike there, ranks
// whose calls differ are caught at once.
//
// STAND_IN_VERSION is the version to report. STAND_IN_OLD_FIRMWARE makes it start as RCCL does on
// such a card. With STAND_IN_IMPATIENT, a rank gives up at once if it comes before rank 0.

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_RANKS = 8, SLOT_BYTES = 1 << 18, SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { BYTES = 1, F32 = 7, SUM = 0 };
typedef enum { ALL_REDUCE, ALL_GATHER, BROADCAST } Kind;

typedef struct {
  atomic_long barriers;
  size_t kind, bytes;
  float data[SLOT_BYTES / sizeof(float)];
} Slot;
typedef struct { Slot* slots; int rank, ranks; atomic_int aborted; } Comm;
typedef struct { char text[128]; } Id;

// Returns 0 if it was aborted.
static int barrier(Comm* comm) {
  long passed = ++comm->slots[comm->rank].barriers;
  for (int rank = 0, tries = 0; rank < comm->ranks; rank++) {
    while (comm->slots[rank].barriers < passed && !comm->aborted) tries++ < 100 ? sched_yield() : usleep(200);
  }
  return !comm->aborted;
}

// `bytes` is the size of what each rank brings.
static int collective(Comm* comm, Kind kind, const char* from, char* to, size_t bytes) {
  Slot *slots = comm->slots, *own = slots + comm->rank;
  for (size_t done = 0; done < bytes && !comm->aborted; done += SLOT_BYTES) {
    size_t size = bytes - done < SLOT_BYTES ? bytes - done : SLOT_BYTES;
    own->kind = kind, own->bytes = bytes;
    memcpy(own->data, from + done, size);
    if (!barrier(comm)) break;
    for (int rank = 0; rank < comm->ranks; rank++) {
      if (slots[rank].kind != kind || slots[rank].bytes != bytes) return INVALID_USAGE;
      if (kind == ALL_GATHER) {
        memcpy(to + rank * bytes + done, slots[rank].data, size);
      } else if (rank == 0) {
        memcpy(to + done, slots[0].data, size);
      } else if (kind == ALL_REDUCE) {
        for (size_t i = 0; i < size / sizeof(float); i++) ((float*)(to + done))[i] += slots[rank].data[i];
      }
    }
    barrier(comm);
  }
  return 0;
}

int ncclGetVersion(int* version) { return *version = atoi(getenv("STAND_IN_VERSION") ?: "22203"), 0; }

int ncclGetUniqueId(Id* id) {
  if (getenv("STAND_IN_OLD_FIRMWARE") && strcmp(getenv("HSA_NO_SCRATCH_RECLAIM") ?: "", "1")) return SYSTEM_ERROR;
  return snprintf(id->text, sizeof id->text, "%s", getenv("NCCL_COMM_ID")), 0;
}

int ncclCommInitRank(Comm** out, int ranks, Id id, int rank) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_FOLDER"), id.text);
  if (getenv("STAND_IN_IMPATIENT") && rank != 0 && access(path, F_OK)) {
    fputs("rank 0 is not there\n", stderr);
    return REMOTE_ERROR;
  }
  int file = open(path, O_RDWR | O_CREAT, 0600);
  size_t bytes = MOST_RANKS * sizeof(Slot);
  if (ranks > MOST_RANKS || file < 0 || ftruncate(file, bytes)) return SYSTEM_ERROR;
  Comm* comm = *out = calloc(1, sizeof(Comm));
  comm->slots = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  comm->rank = rank, comm->ranks = ranks;
  close(file);
  return comm->slots != MAP_FAILED && barrier(comm) ? 0 : SYSTEM_ERROR;
}

int ncclAllReduce(void* from, void* to, size_t count, int type, int operation, Comm* comm, void* stream) {
  if (type != F32 || operation != SUM) return INVALID_USAGE;
  return collective(comm, ALL_REDUCE, from, to, count * sizeof(float));
}

int ncclAllGather(void* from, void* to, size_t count, int type, Comm* comm, void* stream) {
  return type == BYTES ? collective(comm, ALL_GATHER, from, to, count) : INVALID_USAGE;
}

// A file named "damaged" in the folder replaces the start of the next broadcast that a rank receives.
static void damage(void* received, size_t bytes) {
  char path[4096];
  snprintf(path, sizeof path, "%s/damaged", getenv("STAND_IN_FOLDER"));
  int file = open(path, O_RDONLY);
  if (file < 0) return;
  if (read(file, received, bytes) >= 0) unlink(path);
  close(file);
}

int ncclBroadcast(void* from, void* to, size_t count, int type, int root, Comm* comm, void* stream) {
  int status = type == BYTES && root == 0 ? collective(comm, BROADCAST, from, to, count) : INVALID_USAGE;
  if (comm->rank != 0) damage(to, count);
  return status;
}

int ncclCommGetAsyncError(Comm* comm, int* status) { return *status = 0; }
int ncclCommAbort(Comm* comm) { return comm->aborted = 1, 0; }
int ncclCommDestroy(Comm* comm) { return 0; }
const char* ncclGetErrorString(int status) { return status == INVALID_USAGE ? "the ranks' calls differ" : "no shared file"; }
const char* ncclGetLastError(Comm* comm) { return ""; }
