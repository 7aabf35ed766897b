/* usage: suite PES [PART] */
#include "suite.h"

int me, pes, next, previous;
shmem_ctx_t ctx;

void failed(const char *function, int line, const char *condition) {
    fprintf(stderr, "PE %d: %s, line %d: not true: %s\n", me, function, line, condition);
    shmem_global_exit(1);
}

static void test_queries(void) {
    int major, minor, level;
    char name[SHMEM_MAX_NAME_LEN];
    shmem_info_get_version(&major, &minor);
    shmem_info_get_name(name);
    shmem_query_thread(&level);
    CHECK(major == 1 && minor == 6 && !strcmp(name, "farspan") && level == SHMEM_THREAD_MULTIPLE);
    CHECK(_my_pe() == me && _num_pes() == pes);
    CHECK(shmem_pe_accessible(pes - 1) && !shmem_pe_accessible(pes) && !shmem_pe_accessible(-1));
}

static const struct {
    const char *name;
    void (*run)(void);
} parts[] = {
    {"queries", test_queries}, {"memory", test_memory}, {"transfers", test_transfers},
    {"atomics", test_atomics}, {"waits", test_waits}, {"teams", test_teams},
    {"collectives", test_collectives}, {"active-sets", test_active_sets},
    {"extensions", test_extensions}, {"sessions", test_sessions}, {"threads", test_threads},
};

int main(int count, char **arguments) {
    int level = -1, ran = 0;
    CHECK(shmem_init_thread(SHMEM_THREAD_MULTIPLE, &level) == 0 && level == SHMEM_THREAD_MULTIPLE);
    me = shmem_my_pe();
    pes = shmem_n_pes();
    CHECK(count > 1 && pes == atoi(arguments[1]) && pes <= 8);
    next = (me + 1) % pes;
    previous = (me + pes - 1) % pes;

    shmem_team_t backwards;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &backwards) == 0);
    CHECK(shmem_team_create_ctx(backwards, 0, &ctx) == 0);
    for (int part = 0; part < COUNT(parts); part++) {
        if (count > 2 && strcmp(arguments[2], parts[part].name)) continue;
        parts[part].run();
        shmem_barrier_all();
        ran++;
    }
    CHECK(ran > 0);
    shmem_finalize();
    return 0;
}
