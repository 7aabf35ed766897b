// The headers in C++, where the generic names are overloads.
#include <mpp/shmem.h>
#include <shmemx.h>

#include <cassert>

template <typename T> static void exchange(int me, int pes) {
    static T word, sum;
    int next = (me + 1) % pes;
    shmem_p(&word, T(1), next);
    shmem_fence();
    shmem_atomic_add(SHMEM_CTX_DEFAULT, &word, T(2), next);
    shmem_wait_until(&word, SHMEM_CMP_EQ, T(3));
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &sum, &word, 1);
    shmem_sync(SHMEM_TEAM_WORLD);
    assert(shmem_g(&sum, next) == T(3 * pes));
}

int main() {
    shmem_init();
    int me = shmem_my_pe(), pes = shmem_n_pes();
    assert(pes == 2);
    exchange<int>(me, pes);
    exchange<long>(me, pes);
    exchange<unsigned long long>(me, pes);
    shmem_finalize();
}
