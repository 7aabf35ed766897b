/* Prints what compiled programs depend on. Any compatible headers give the same text. */
#include <armcix.h>
#include <stddef.h>
#include <stdio.h>

#define SHOW(value) printf(#value " = %d\n", (int)(value))
#define TYPE(type) SHOW(sizeof(type)), SHOW(_Alignof(type))
#define FIELD(type, name) SHOW(offsetof(type, name)), SHOW(sizeof(((type *)0)->name))

int main(void) {
    TYPE(armci_size_t), TYPE(armci_domain_t), TYPE(armci_hdl_t), TYPE(armcix_mutex_hdl_t);
    TYPE(ARMCI_Group), FIELD(ARMCI_Group, comm), FIELD(ARMCI_Group, rank), FIELD(ARMCI_Group, size);
    TYPE(armci_giov_t), FIELD(armci_giov_t, src_ptr_array), FIELD(armci_giov_t, dst_ptr_array);
    FIELD(armci_giov_t, bytes), FIELD(armci_giov_t, ptr_array_len);
    SHOW(ARMCI_ACC_INT), SHOW(ARMCI_ACC_LNG), SHOW(ARMCI_ACC_FLT), SHOW(ARMCI_ACC_DBL);
    SHOW(ARMCI_ACC_CPL), SHOW(ARMCI_ACC_DCP), SHOW(ARMCI_DOMAIN_SMP);
    SHOW(ARMCI_FETCH_AND_ADD), SHOW(ARMCI_FETCH_AND_ADD_LONG), SHOW(ARMCI_SWAP);
    SHOW(ARMCI_SWAP_LONG), SHOW(SCOPE_ALL), SHOW(SCOPE_NODE), SHOW(SCOPE_MASTERS);
    SHOW(ARMCI_INT), SHOW(ARMCI_LONG), SHOW(ARMCI_LONG_LONG), SHOW(ARMCI_FLOAT), SHOW(ARMCI_DOUBLE);
    return 0;
}
