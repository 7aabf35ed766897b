/* ARMCI on farspan: one-sided access to memory that ranks have allocated together.
 *
 * The types and constants have the layout and values of ARMCI-MPI 0.3.1.
 *
 * A call is collective only where it says so. A `target` is a world rank. A remote address is one
 * that ARMCI_Malloc gave the caller for that rank, plus an offset. A bad argument changes nothing,
 * prints a line that starts with "farspan", and ends the job; so a call that returns a status
 * returns 0. Threads may call anything that is not collective at the same time.
 */
#ifndef FARSPAN_ARMCI_H
#define FARSPAN_ARMCI_H

#include <mpi.h>

#define ARMCI_FARSPAN 1

/* Each call has a second name, with a P or p in front, that a profiler's wrapper can call. */
#ifdef __cplusplus
#define FARSPAN_ARMCI_EXTERN extern "C"
#else
#define FARSPAN_ARMCI_EXTERN extern
#endif
#define FARSPAN_ARMCI(result, name, parameters) \
    FARSPAN_ARMCI_EXTERN result name parameters; \
    FARSPAN_ARMCI_EXTERN result P##name parameters
#define farspan_armci(result, name, parameters) \
    FARSPAN_ARMCI_EXTERN result name parameters; \
    FARSPAN_ARMCI_EXTERN result p##name parameters

/* Tells the library which mpi.h this file saw, since the size of ARMCI_Group depends on it. */
#if defined(OPEN_MPI)
#define FARSPAN_COMPILED_WITH farspan_compiled_with_open_mpi
#elif defined(MPICH_VERSION)
#define FARSPAN_COMPILED_WITH farspan_compiled_with_mpich
#endif
#if defined(FARSPAN_COMPILED_WITH) && defined(__GNUC__)
FARSPAN_ARMCI_EXTERN char FARSPAN_COMPILED_WITH __attribute__((weak, visibility("default")));
char FARSPAN_COMPILED_WITH = 0;
#endif

/* ---- Types ---- */

typedef long armci_size_t;

/* What an accumulate adds: int, long, float, double, and pairs of float and double as complex
 * numbers. ARMCI_ACC_RA is an exclusive or of longs, and ignores the scale. */
enum ARMCI_Acc_e {
    ARMCI_ACC_INT = 0,
    ARMCI_ACC_LNG = 1,
    ARMCI_ACC_FLT = 2,
    ARMCI_ACC_DBL = 3,
    ARMCI_ACC_CPL = 4,
    ARMCI_ACC_DCP = 5,
    ARMCI_ACC_RA = 43
};

enum ARMCI_Rmw_e { ARMCI_FETCH_AND_ADD, ARMCI_FETCH_AND_ADD_LONG, ARMCI_SWAP, ARMCI_SWAP_LONG };

/* Stands for the operations that were started with it. It owns nothing, so it may be copied,
 * reused or dropped at any time. */
typedef struct armci_hdl_s {
    int opaque[2];
} armci_hdl_t;

/* `ptr_array_len` segments of `bytes` each. */
typedef struct {
    void **src_ptr_array;
    void **dst_ptr_array;
    int bytes;
    int ptr_array_len;
} armci_giov_t;

/* Copies of a group are as good as the original, until one of them is freed. */
typedef struct {
    MPI_Comm comm; /* The program may use it. MPI_COMM_NULL outside the group. */
    MPI_Comm reserved;
    void *opaque[2];
    int rank; /* -1 outside the group. */
    int size; /* 0 outside the group. */
} ARMCI_Group;

enum armci_domain_e { ARMCI_DOMAIN_SMP };
typedef int armci_domain_t;

/* ---- Start and end ---- */

/* Collective, over MPI_COMM_WORLD or `comm`. These start MPI if the program has not. They nest:
 * the last matching ARMCI_Finalize ends the library. Every thread level is provided. */
FARSPAN_ARMCI(int, ARMCI_Init, (void));
FARSPAN_ARMCI(int, ARMCI_Init_args, (int *argc, char ***argv));
FARSPAN_ARMCI(int, ARMCI_Init_thread, (int level));
FARSPAN_ARMCI(int, ARMCI_Init_thread_comm, (int level, MPI_Comm comm));
/* The same, but it returns 1, as Global Arrays expects. */
FARSPAN_ARMCI(int, ARMCI_Init_mpi_comm, (MPI_Comm comm));
FARSPAN_ARMCI(int, ARMCI_Initialized, (void));

/* Collective. Completes all operations and frees all memory, groups and mutexes. A call too many
 * does nothing, and MPI_Finalize makes up for a missing one. */
FARSPAN_ARMCI(int, ARMCI_Finalize, (void));
/* Has nothing to do: a job leaves nothing behind, however it ends. */
FARSPAN_ARMCI(void, ARMCI_Cleanup, (void));
/* Prints the message and ends the job. */
FARSPAN_ARMCI(void, ARMCI_Error, (const char *message, int code));
/* The same, under the names that ComEx has. */
farspan_armci(void, armci_die, (const char *message, int code));
farspan_armci(void, armci_die2, (const char *message, int code, int second_code));

/* ---- Memory ---- */

/* Collective, over the world or `group`. Sizes may differ. `addresses` gets each member's address,
 * which is aligned to a page, or null for no bytes. Those of ranks on the caller's node can be
 * dereferenced. The contents are unspecified. `device` is ignored. */
FARSPAN_ARMCI(int, ARMCI_Malloc, (void **addresses, armci_size_t bytes));
FARSPAN_ARMCI(int, ARMCI_Malloc_group, (void **addresses, armci_size_t bytes, ARMCI_Group *group));
FARSPAN_ARMCI(int, ARMCI_Malloc_memdev, (void **addresses, armci_size_t bytes, const char *device));
FARSPAN_ARMCI(int, ARMCI_Malloc_group_memdev,
              (void **addresses, armci_size_t bytes, ARMCI_Group *group, const char *device));

/* Collective, over those that allocated. Each passes its own address, even if that is null. */
FARSPAN_ARMCI(int, ARMCI_Free, (void *address));
FARSPAN_ARMCI(int, ARMCI_Free_group, (void *address, ARMCI_Group *group));
FARSPAN_ARMCI(int, ARMCI_Free_memdev, (void *address));

/* Private memory. Any memory may be the local side of a transfer, but RDMA uses this without a copy. */
FARSPAN_ARMCI(void *, ARMCI_Malloc_local, (armci_size_t bytes));
FARSPAN_ARMCI(int, ARMCI_Free_local, (void *address));

/* Optional brackets around the caller's loads and stores. Each is a processor fence. */
FARSPAN_ARMCI(void, ARMCI_Access_begin, (void *address));
FARSPAN_ARMCI(void, ARMCI_Access_end, (void *address));

/* Both are 1: memory for remote access must come from ARMCI_Malloc. */
FARSPAN_ARMCI(int, ARMCI_Uses_shm, (void));
FARSPAN_ARMCI(int, ARMCI_Uses_shm_grp, (ARMCI_Group *group));
/* Allowed at any time, and needless: there is no heap to size. */
FARSPAN_ARMCI(void, ARMCI_Set_shm_limit, (unsigned long bytes));

/* ---- Blocking transfers ----
 *
 * On return the local buffer is reusable, and a get has its data. A write arrives by itself, and
 * has arrived after a fence. The caller's later operations on that target come after it.
 *
 * An accumulate is dst += *scale * src. Each element is atomic against other accumulates. */

FARSPAN_ARMCI(int, ARMCI_Put, (void *src, void *dst, int bytes, int target));
FARSPAN_ARMCI(int, ARMCI_Get, (void *src, void *dst, int bytes, int target));
FARSPAN_ARMCI(int, ARMCI_Acc, (int type, void *scale, void *src, void *dst, int bytes, int target));

/* Strided: rows of count[0] bytes, repeated count[i + 1] times at strides[i] bytes for each of the
 * 0 to 8 `levels`. */
FARSPAN_ARMCI(int, ARMCI_PutS, (void *src, int src_strides[], void *dst, int dst_strides[],
                                int count[], int levels, int target));
FARSPAN_ARMCI(int, ARMCI_GetS, (void *src, int src_strides[], void *dst, int dst_strides[],
                                int count[], int levels, int target));
FARSPAN_ARMCI(int, ARMCI_AccS, (int type, void *scale, void *src, int src_strides[], void *dst,
                                int dst_strides[], int count[], int levels, int target));

/* Vector: segments may lie in different allocations. Where they overlap, the last put or get wins,
 * and every accumulate counts. To keep that order off the node, a non-blocking call may wait between
 * overlapping segments of different lengths or allocations. */
FARSPAN_ARMCI(int, ARMCI_PutV, (armci_giov_t *descriptors, int count, int target));
FARSPAN_ARMCI(int, ARMCI_GetV, (armci_giov_t *descriptors, int count, int target));
FARSPAN_ARMCI(int, ARMCI_AccV,
              (int type, void *scale, armci_giov_t *descriptors, int count, int target));

/* A put, after all of which the target's `flag` becomes `value`. */
FARSPAN_ARMCI(int, ARMCI_Put_flag,
              (void *src, void *dst, int bytes, int *flag, int value, int target));
FARSPAN_ARMCI(int, ARMCI_PutS_flag, (void *src, int src_strides[], void *dst, int dst_strides[],
                                     int count[], int levels, int *flag, int value, int target));
FARSPAN_ARMCI(int, ARMCI_PutS_flag_dir,
              (void *src, int src_strides[], void *dst, int dst_strides[], int count[], int levels,
               int *flag, int value, int target));

FARSPAN_ARMCI(int, ARMCI_PutValueInt, (int value, void *dst, int target));
FARSPAN_ARMCI(int, ARMCI_PutValueLong, (long value, void *dst, int target));
FARSPAN_ARMCI(int, ARMCI_PutValueFloat, (float value, void *dst, int target));
FARSPAN_ARMCI(int, ARMCI_PutValueDouble, (double value, void *dst, int target));
FARSPAN_ARMCI(int, ARMCI_GetValue, (void *src, void *dst, int target, int bytes));
FARSPAN_ARMCI(int, ARMCI_GetValueInt, (void *src, int target));
FARSPAN_ARMCI(long, ARMCI_GetValueLong, (void *src, int target));
FARSPAN_ARMCI(float, ARMCI_GetValueFloat, (void *src, int target));
FARSPAN_ARMCI(double, ARMCI_GetValueDouble, (void *src, int target));

/* Stores the old value of the target's int or long in *local. It adds `value`, or swaps in *local.
 * It is complete on return, and atomic against other calls of ARMCI_Rmw. */
FARSPAN_ARMCI(int, ARMCI_Rmw, (int op, void *local, void *remote, int value, int target));

/* ---- Non-blocking transfers ----
 *
 * After a wait they are what a blocking call is on return; until then they are unordered. Strides,
 * counts, descriptors, scales and values are copied at once. `handle` may be null. */

FARSPAN_ARMCI(int, ARMCI_NbPut, (void *src, void *dst, int bytes, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbGet, (void *src, void *dst, int bytes, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbAcc, (int type, void *scale, void *src, void *dst, int bytes, int target,
                                 armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbPutS, (void *src, int src_strides[], void *dst, int dst_strides[],
                                  int count[], int levels, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbGetS, (void *src, int src_strides[], void *dst, int dst_strides[],
                                  int count[], int levels, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbAccS,
              (int type, void *scale, void *src, int src_strides[], void *dst, int dst_strides[],
               int count[], int levels, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbPutV,
              (armci_giov_t *descriptors, int count, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbGetV,
              (armci_giov_t *descriptors, int count, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbAccV, (int type, void *scale, armci_giov_t *descriptors, int count,
                                  int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbPutValueInt, (int value, void *dst, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbPutValueLong, (long value, void *dst, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbPutValueFloat,
              (float value, void *dst, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbPutValueDouble,
              (double value, void *dst, int target, armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_NbGetValue,
              (void *src, void *dst, int target, int bytes, armci_hdl_t *handle));

FARSPAN_ARMCI(void, ARMCI_INIT_HANDLE, (armci_hdl_t *handle));
/* Small operations with an aggregate handle are sent together, at the latest by its wait. */
FARSPAN_ARMCI(void, ARMCI_SET_AGGREGATE_HANDLE, (armci_hdl_t *handle));
FARSPAN_ARMCI(void, ARMCI_UNSET_AGGREGATE_HANDLE, (armci_hdl_t *handle));

/* A null handle stands for all operations. */
FARSPAN_ARMCI(int, ARMCI_Wait, (armci_hdl_t *handle));
/* 0 if a wait would return at once, and else 1. */
FARSPAN_ARMCI(int, ARMCI_Test, (armci_hdl_t *handle));
FARSPAN_ARMCI(int, ARMCI_WaitProc, (int target));
FARSPAN_ARMCI(int, ARMCI_WaitAll, (void));

/* ---- Synchronization ---- */

/* Completes the caller's operations, waited for or not, at one target, at the members of a group that
 * it belongs to, or at all. */
FARSPAN_ARMCI(void, ARMCI_Fence, (int target));
FARSPAN_ARMCI(void, ARMCI_GroupFence, (ARMCI_Group *group));
FARSPAN_ARMCI(void, ARMCI_AllFence, (void));
/* Collective. ARMCI_AllFence, and then a wait for all ranks. */
FARSPAN_ARMCI(void, ARMCI_Barrier, (void));

/* Sends a notification, which arrives after the caller's earlier writes to `target`. Returns how
 * many it has sent there. */
farspan_armci(int, armci_notify, (int target));
/* Waits for the next notification from `source`. Stores its number in *awaited, and returns how
 * many have arrived. */
farspan_armci(int, armci_notify_wait, (int source, int *awaited));

/* Collective. The caller comes to own `count` mutexes; counts may differ or be zero. */
FARSPAN_ARMCI(int, ARMCI_Create_mutexes, (int count));
FARSPAN_ARMCI(int, ARMCI_Destroy_mutexes, (void));
/* Mutexes are fair and not reentrant. Unlocking first completes the caller's operations. */
FARSPAN_ARMCI(void, ARMCI_Lock, (int mutex, int owner));
FARSPAN_ARMCI(void, ARMCI_Unlock, (int mutex, int owner));

/* ---- Groups ---- */

/* Collective over `members`, which are ranks of the default group or of `parent`. Other ranks may
 * call too, and get a group that they are outside of. */
FARSPAN_ARMCI(void, ARMCI_Group_create, (int size, int *members, ARMCI_Group *group));
FARSPAN_ARMCI(void, ARMCI_Group_create_child,
              (int size, int *members, ARMCI_Group *group, ARMCI_Group *parent));
/* Collective over the members. */
FARSPAN_ARMCI(void, ARMCI_Group_free, (ARMCI_Group *group));

/* Returns 1 outside the group. */
FARSPAN_ARMCI(int, ARMCI_Group_rank, (ARMCI_Group *group, int *rank));
FARSPAN_ARMCI(void, ARMCI_Group_size, (ARMCI_Group *group, int *size));
/* The world rank of the member `rank`. */
FARSPAN_ARMCI(int, ARMCI_Absolute_id, (ARMCI_Group *group, int rank));

FARSPAN_ARMCI(void, ARMCI_Group_set_default, (ARMCI_Group *group));
FARSPAN_ARMCI(void, ARMCI_Group_get_default, (ARMCI_Group *group));
FARSPAN_ARMCI(void, ARMCI_Group_get_world, (ARMCI_Group *group));

/* ---- Nodes ----
 *
 * In these headers a node is a run of consecutive ranks that share memory, and all nodes have the
 * same size, as Global Arrays needs: the largest that the placement allows, which may be 1. So a
 * host may hold several; transfers between them still use shared memory. Nodes are numbered in the
 * order of their ranks. A negative `node` is the caller's. */

FARSPAN_ARMCI(int, ARMCI_Same_node, (int target));
farspan_armci(int, armci_sameclusnode, (int target));
farspan_armci(int, armci_domain_count, (armci_domain_t domain));
farspan_armci(int, armci_domain_my_id, (armci_domain_t domain));
farspan_armci(int, armci_domain_id, (armci_domain_t domain, int target));
farspan_armci(int, armci_domain_same_id, (armci_domain_t domain, int target));
farspan_armci(int, armci_domain_nprocs, (armci_domain_t domain, int node));
farspan_armci(int, armci_domain_glob_proc_id, (armci_domain_t domain, int node, int local_rank));

/* ---- Local copies ---- */

FARSPAN_ARMCI(void, ARMCI_Copy, (void *src, void *dst, int bytes));
/* From rows into `packed`, and from `packed` into rows. */
farspan_armci(void, armci_write_strided,
              (void *src, int levels, int strides[], int count[], char *packed));
farspan_armci(void, armci_read_strided,
              (void *dst, int levels, int strides[], int count[], char *packed));

#include "message.h"

#endif
