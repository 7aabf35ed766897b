#include "armci.h"

#ifndef ARMCI_FARSPAN
#error "this is the armci.h of another library"
#endif

MPI_Comm armci_group_comm(ARMCI_Group *group);

int world_size(void) {
    ARMCI_Group world;
    int size;
    ARMCI_Init();
    ARMCI_Group_get_world(&world);
    MPI_Comm_size(armci_group_comm(&world), &size);
    ARMCI_Finalize();
    return size;
}
