/* usage: endings CASE. Two PEs start, fail or end in the named way; `run` knows what must follow. */
#define _POSIX_C_SOURCE 200809L
#include <pshmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef ANOTHER_PROGRAM
static long lock, barriers, global;
#else
static long global, lock, barriers;
#endif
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

static void clean_up(void) {
    shmem_long_p(&global, 5, 1 - shmem_my_pe());
    shmem_barrier_all();
    if (shmem_my_pe() == 0) printf("the handler read %ld\n", global);
}

static void clean_up_and_finalize(void) {
    clean_up();
    shmem_finalize();
}

/* A team that has been destroyed, and with it its context. */
static shmem_team_t old_team;
static shmem_ctx_t old_context, old_team_context;

static void destroy_handles(void) {
    shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 2, NULL, 0, &old_team);
    shmem_team_create_ctx(old_team, 0, &old_team_context);
    shmem_ctx_create(0, &old_context);
    shmem_ctx_long_p(old_context, &global, 0, shmem_my_pe());
    shmem_ctx_destroy(old_context);
    shmem_team_destroy(old_team);
    /* These must not bring the old ones back to life. */
    shmem_team_t team;
    shmem_ctx_t context;
    shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 2, NULL, 0, &team);
    shmem_team_create_ctx(team, 0, &context);
}

#define CASE(name) if (!strcmp(arguments[count - 1], name))

/* Only one PE errs. The other is waiting for it. */
static void misuse(int count, char **arguments, long *object, long *small) {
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
    CASE("old-context") shmem_ctx_long_p(old_context, &global, 1, 0);
    CASE("old-context-twice") shmem_ctx_destroy(old_context);
    CASE("old-team-context") shmem_ctx_quiet(old_team_context);
    CASE("old-team") shmem_team_sync(old_team);
    CASE("made-up-team") shmem_team_n_pes((shmem_team_t)object);
    CASE("no-handle") shmem_ctx_create(0, NULL);
    CASE("next-object") shmem_long_put(small + 1, object, 16, 0);
    CASE("previous-object") shmem_long_iget(object, small + 16, 1, -1, 2, 0);
    CASE("small-destination") shmem_long_fcollect(SHMEM_TEAM_WORLD, small, object, 9);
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
    CASE("early-handler") atexit(clean_up);
    CASE("early-finalize") atexit(clean_up_and_finalize);
    shmem_init();
    int me = shmem_my_pe(), running;
    if (shmem_n_pes() != 2) return 99;
    long *object = shmem_malloc(1 << 20);
    CASE("sizes") shmem_malloc(8 + me);
    long *small = shmem_calloc(16, sizeof(long)), *neighbour = shmem_calloc(16, sizeof(long));
    if (neighbour != small + 16) return 98;
    destroy_handles();
    if (me == 1) misuse(count, arguments, object, small);
    shmem_barrier_all();

    /* What PE 0 has buffered appears, whichever way it waits. A PE that computes ends all the same. */
    if (!strncmp(arguments[count - 1], "flush-", 6)) {
        if (me == 0) fputs("kept", fdopen(dup(STDOUT_FILENO), "w"));
        if (me == 1) shmem_set_lock(&lock);
        shmem_sync_all();
        if (me == 1) shmem_global_exit(4);
        CASE("flush-barrier") shmem_barrier_all();
        CASE("flush-wait") shmem_long_wait_until(&global, SHMEM_CMP_EQ, 1);
        CASE("flush-lock") shmem_set_lock(&lock);
        CASE("flush-short-waits") for (;;) shmem_long_wait_until(&global, SHMEM_CMP_EQ, 0);
        CASE("flush-computing") for (;;) sleep(1);
    }
    CASE("early-handler") exit(0);
    CASE("early-finalize") exit(0);
    CASE("heap-only") {
        static long sync_words[SHMEM_SYNC_SIZE];
        shmem_long_p(small, 7, 1 - me);
        shmem_barrier(0, 0, 2, sync_words);
        if (me == 0) printf("read %ld, accessible %d\n", *small, shmem_addr_accessible(&global, 1));
    }
    CASE("global") if (me == 0) shmem_long_p(&global, 1, 1);
    /* Creation may fail, but what it grants must work. */
    CASE("many-contexts") {
        shmem_ctx_t context;
        long made = 0;
        for (; made < 3000 && !shmem_ctx_create(0, &context); made++)
            shmem_ctx_long_atomic_fetch_inc(context, &global, 1 - me);
        shmem_barrier_all();
        if (me == 0) printf("%ld of %ld\n", global, made);
    }
    CASE("session") if (me == 0) {
        shmem_ctx_session_start(SHMEM_CTX_DEFAULT, SHMEM_CTX_SESSION_BATCH, NULL, 0);
        for (int at = 0; at < 10000; at++) {
            shmem_long_atomic_add(small, 1, 1);
            shmem_long_put(object + 4 * at, neighbour, 1 + at % 4, 1);
        }
        shmem_ctx_session_stop(SHMEM_CTX_DEFAULT);
    }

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
