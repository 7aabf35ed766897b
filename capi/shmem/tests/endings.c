/* usage: endings CASE. Two PEs start, fail or end in the named way; `run` knows what must follow. */
#include <pshmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static long global, lock, barriers;
static const long constant = 1;

/* What a profiler would do. */
void shmem_barrier_all(void) {
    barriers++;
    pshmem_barrier_all();
}

static void fork_a_child(void) {
    int status;
    if (fork() == 0) _exit(++global);
    wait(&status);
    printf("child %d, parent %ld\n", WEXITSTATUS(status), global);
    global += 10;
}

#define CASE(name) if (!strcmp(arguments[count - 1], name))

/* Only one PE errs. The other is waiting for it. */
static void misuse(int count, char **arguments, long *object) {
    long on_stack = 0;
    CASE("pe") shmem_long_p(&global, 1, 2);
    CASE("negative-pe") shmem_long_atomic_inc(&global, -1);
    CASE("stack") shmem_long_get(&global, &on_stack, 1, 0);
    CASE("malloc") shmem_putmem(malloc(8), &global, 8, 0);
    CASE("constant") shmem_long_p((long *)&constant, 2, 0);
    CASE("signal") shmem_long_put_signal(&global, &global, 1, (uint64_t *)&on_stack, 1, SHMEM_SIGNAL_SET, 0);
    CASE("past-the-end") shmem_long_iput(object, &global, 1 << 20, 0, 2, 0);
    CASE("count") shmem_long_put(object, object, -1, 0);
    CASE("misaligned") shmem_int_atomic_add((int *)((char *)object + 1), 1, 0);
    CASE("context") shmem_ctx_long_p(SHMEM_CTX_INVALID, &global, 1, 0);
    CASE("wait") shmem_long_wait_until(&on_stack, SHMEM_CMP_EQ, 1);
    CASE("comparison") shmem_long_test(&global, 99, 1);
    CASE("free") shmem_free(object + 1);
    CASE("root") shmem_long_broadcast(SHMEM_TEAM_WORLD, object, object, 1, 2);
    CASE("active-set") shmem_barrier(0, 1, 2, object);
    CASE("outsider") shmem_barrier(0, 0, 1, object);
    CASE("unlock") shmem_clear_lock(&lock);
    CASE("exit") exit(3);
    CASE("global-exit") {
        printf("unfinished line");
        shmem_global_exit(7);
    }
    CASE("global-exit-0") shmem_global_exit(0);
}

int main(int count, char **arguments) {
    CASE("early") shmem_quiet();
    shmem_init();
    int me = shmem_my_pe(), running;
    if (shmem_n_pes() != 2) return 99;
    long *object = shmem_malloc(1 << 20);
    CASE("sizes") shmem_malloc(8 + me);
    if (me == 1) misuse(count, arguments, object);
    shmem_barrier_all();

    CASE("no-finalize") {
        if (me == 0) printf("%ld barrier, read %ld\n", barriers, shmem_long_g(&global, 1));
        return 0;
    }
    CASE("fork-at-exit") {
        fork_a_child();
        return atexit(fork_a_child);
    }
    /* It is a job of one PE, and does not take its parent's place. */
    CASE("child-job") if (me == 0) printf("the child exited with %d\n", system("./endings plain") >> 8);
    CASE("again") {
        shmem_init();
        shmem_finalize();
        shmem_long_atomic_add(&global, 10, 1 - me);
        shmem_finalize();
        shmem_query_initialized(&running);
        global += 1 + running;
        shmem_init();
        if (me == 0) printf("read %ld\n", shmem_long_g(&global, 1));
    }
    shmem_finalize();
    CASE("late") shmem_long_p(&global, 1, 0);
    return 0;
}
