// A C++ program that wraps two calls, as a profiler does.
#include <message.h>

static int calls;

int ARMCI_PutValueInt(int value, void *dst, int target) {
    calls++;
    return PARMCI_PutValueInt(value, dst, target);
}

void armci_msg_barrier() {
    calls++;
    parmci_msg_barrier();
}

int main() {
    void *parts[2];
    ARMCI_Init();
    if (armci_msg_nproc() != 2) return 1;
    int me = armci_msg_me();
    ARMCI_Malloc(parts, sizeof(int));
    ARMCI_PutValueInt(7, parts[1 - me], 1 - me);
    armci_msg_barrier();
    bool passed = *static_cast<int *>(parts[me]) == 7 && calls == 2;
    ARMCI_Finalize();
    return !passed;
}
