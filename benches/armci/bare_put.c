/* The least that a non-blocking put costs: a call into a shared library that checks nothing, and
 * copies 8 bytes. `compare` preloads it into armci_bench, on one node, for the case nbput_8Bx1024. */
#include <string.h>

#include "armci.h"

int ARMCI_NbPut(void *src, void *dst, int bytes, int target, armci_hdl_t *handle) {
    (void)bytes, (void)target, (void)handle;
    memcpy(dst, src, 8);
    return 0;
}
