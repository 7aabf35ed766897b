/* A program of the first release, which hands each of ARMCI's structs to the library. */
#include <armci.h>
#include <assert.h>
#include <stdio.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    ARMCI_Init();
    int me = armci_msg_me(), next = (me + 1) % 3, members[] = {0, 1, 2};
    assert(armci_msg_nproc() == 3);
    ARMCI_Group group;
    ARMCI_Group_create(3, members, &group);
    assert(group.rank == me && group.size == 3);
    MPI_Barrier(group.comm);

    long *parts[3], values[] = {me, 10 + me}, scale = 2, old;
    ARMCI_Malloc_group((void **)parts, 4 * sizeof(long), &group);
    for (int at = 0; at < 4; at++) parts[me][at] = 0;
    ARMCI_Barrier();

    armci_hdl_t handle;
    int dense[] = {sizeof(long)}, spread[] = {2 * sizeof(long)}, count[] = {sizeof(long), 2};
    ARMCI_INIT_HANDLE(&handle);
    ARMCI_NbPutS(values, dense, parts[next], spread, count, 1, next, &handle);
    ARMCI_Wait(&handle);
    void *from[] = {&values[1]}, *to[] = {&parts[next][1]};
    armci_giov_t vector = {from, to, sizeof(long), 1};
    ARMCI_AccV(ARMCI_ACC_LNG, &scale, &vector, 1, next);
    ARMCI_Rmw(ARMCI_FETCH_AND_ADD_LONG, &old, &parts[0][3], 1, 0);
    ARMCI_Barrier();

    long previous = (me + 2) % 3, *own = parts[me];
    assert(own[0] == previous && own[1] == 20 + 2 * previous && own[2] == 10 + previous);
    armci_msg_gop_scope(SCOPE_ALL, &old, 1, "+", ARMCI_LONG);
    assert(old == 0 + 1 + 2);
    if (me == 0) puts("3 ranks agree");
    ARMCI_Free_group(own, &group);
    ARMCI_Group_free(&group);
    ARMCI_Finalize();
    return MPI_Finalize();
}
