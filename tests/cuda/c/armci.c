/* usage: armci RANKS [misuse]. Device pointers as the local side of ARMCI's transfers. */
#include <armci.h>
#include <mpi.h>

#include "device.h"

enum { SIDE = 300, LEN = SIDE * SIDE };
static double values[LEN], got[LEN];

int main(int count, char **arguments) {
    int me, ranks;
    void *parts[8];
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(count > 1 && ranks == atoi(arguments[1]) && ranks <= 8);
    int mpi_uses_cuda = driver_is_loaded(), next = (me + 1) % ranks;
    ARMCI_Init();
    ARMCI_Malloc(parts, sizeof values);
    double *remote = parts[next], scale = 0.5;
    EACH(at, LEN) values[at] = 1000000.0 * me + at;
    /* After these, short transfers to this page skip most checks. */
    EACH(turn, 3) ARMCI_Put(values + 9, remote, 8, next);
    CHECK(driver_is_loaded() == mpi_uses_cuda);

    start_cuda();
    double *local = device_malloc(sizeof values), *other = device_malloc(sizeof values);
    upload(local, values, sizeof values);
    ARMCI_Put(local + 1, remote, 8, next);
    ARMCI_Get(remote, other, 8, next);
    download(got, other, 8);
    CHECK(got[0] == values[1]);

    armci_hdl_t handle;
    int stride = SIDE * sizeof(double), counts[] = {7 * sizeof(double), SIDE};
    ARMCI_INIT_HANDLE(&handle);
    ARMCI_NbPut(local, remote, sizeof values, next, &handle);
    ARMCI_Wait(&handle);
    ARMCI_AccS(ARMCI_ACC_DBL, &scale, local + 1, &stride, remote, &stride, counts, 1, next);
    ARMCI_NbGet(remote, other, sizeof values, next, &handle);
    ARMCI_Wait(&handle);
    download(got, other, sizeof values);
    EACH(at, LEN) CHECK(got[at] == values[at] + (at % SIDE < 7 ? scale * values[at + 1] : 0));

    /* One list with host memory and two device allocations, in which the last piece wins. */
    double three = 3, *sources[] = {local + 20, &three, other + 21, local + 22, &three};
    double *places[] = {remote, remote + 1, remote + 2, remote + 1, remote + 3};
    armci_giov_t list = {(void **)sources, (void **)places, sizeof(double), 5};
    ARMCI_PutV(&list, 1, next);
    ARMCI_Get(remote, got, 4 * sizeof(double), next);
    CHECK(got[0] == values[20] && got[1] == values[22] && got[2] == values[21] && got[3] == 3);
    double *results[] = {other + 1, got + 9, local, got + 8, other};
    list = (armci_giov_t){(void **)places, (void **)results, sizeof(double), 5};
    ARMCI_GetV(&list, 1, next);
    download(got, other, 2 * sizeof(double));
    CHECK(got[0] == 3 && got[1] == values[20] && got[8] == values[22] && got[9] == values[22]);

    /* Managed memory is host memory to every routine. */
    long *managed;
    call("cuMemAllocManaged", (uintptr_t)&managed, 4096, 1);
    managed[0] = 41;
    ARMCI_Put(managed, remote, sizeof(long), next);
    ARMCI_Rmw(ARMCI_FETCH_AND_ADD_LONG, managed + 1, remote, 1, next);
    ARMCI_Copy(managed + 1, managed + 2, sizeof(long));
    CHECK(managed[2] == 41);
    if (count > 2) ARMCI_Rmw(ARMCI_FETCH_AND_ADD_LONG, local, remote, 1, next);

    ARMCI_Barrier();
    ARMCI_Free(parts[me]);
    ARMCI_Finalize();
    return MPI_Finalize();
}
