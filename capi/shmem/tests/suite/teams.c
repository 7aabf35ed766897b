/* Teams and contexts. */
#include "suite.h"

static int sum_of_pes(shmem_team_t team) {
    static int mine, sum;
    mine = me;
    CHECK(shmem_int_sum_reduce(team, &sum, &mine, 1) == 0);
    return sum;
}

static void strided(void) {
    shmem_team_t evens, owner;
    shmem_team_config_t wanted = {.num_contexts = 3}, config = {0};
    int size = (pes + 1) / 2;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 2, size, &wanted, SHMEM_TEAM_NUM_CONTEXTS, &evens) == 0);
    if (me % 2) {
        CHECK(evens == SHMEM_TEAM_INVALID);
        return;
    }
    CHECK(shmem_team_my_pe(evens) == me / 2 && shmem_team_n_pes(evens) == size);
    CHECK(shmem_team_get_config(evens, SHMEM_TEAM_NUM_CONTEXTS, &config) == 0 && config.num_contexts == 3);
    CHECK(shmem_team_translate_pe(evens, size - 1, SHMEM_TEAM_WORLD) == 2 * (size - 1));
    CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, 1, evens) == -1);
    CHECK(sum_of_pes(evens) == size * (size - 1));

    /* Destroying the team completes its context's put. */
    static int arrived;
    static const int one = 1;
    shmem_ctx_t context;
    CHECK(shmem_team_create_ctx(evens, SHMEM_CTX_SERIALIZED, &context) == 0);
    CHECK(shmem_ctx_get_team(context, &owner) == 0 && owner == evens);
    shmem_ctx_int_put_nbi(context, &arrived, &one, 1, (me / 2 + 1) % size);
    CHECK(shmem_sync(evens) == 0);
    shmem_team_destroy(evens);
    shmem_int_wait_until(&arrived, SHMEM_CMP_EQ, 1);
}

static void grid(int width) {
    shmem_team_t row, column;
    int row_sum = 0, column_sum = 0;
    for (int pe = 0; pe < pes; pe++) {
        row_sum += pe / width == me / width ? pe : 0;
        column_sum += pe % width == me % width ? pe : 0;
    }
    CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, width, NULL, 0, &row, NULL, 0, &column) == 0);
    CHECK(shmem_team_my_pe(row) == me % width && shmem_team_my_pe(column) == me / width);
    CHECK(sum_of_pes(row) == row_sum && sum_of_pes(column) == column_sum);
    shmem_team_destroy(row);
    shmem_team_destroy(column);
}

static void nodes(void) {
    const char *setting = getenv("FARSPAN_RANKS_PER_NODE");
    CHECK(shmem_team_my_pe(SHMEMX_TEAM_NODE) == shmem_team_my_pe(SHMEM_TEAM_SHARED));
    CHECK(sum_of_pes(SHMEMX_TEAM_NODE) == sum_of_pes(SHMEM_TEAM_SHARED));
    if (setting) CHECK(shmem_team_my_pe(SHMEM_TEAM_SHARED) == me % atoi(setting));
}

static void invalid_handles(void) {
    shmem_team_t team = SHMEM_TEAM_WORLD, other;
    shmem_ctx_t context = SHMEM_CTX_DEFAULT;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 1, 1, pes, NULL, 0, &team) != 0 && team == SHMEM_TEAM_INVALID);
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, -1, 1, 1, NULL, 0, &team) != 0);
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 0, 2, NULL, 0, &team) != 0);
    CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, 0, NULL, 0, &team, NULL, 0, &other) != 0);
    CHECK(shmem_team_split_strided(SHMEM_TEAM_INVALID, 0, 1, 1, NULL, 0, &team) != 0);
    CHECK(shmem_team_my_pe(team) == -1 && shmem_team_n_pes(team) == -1 && shmem_team_sync(team) != 0);
    CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, pes, SHMEM_TEAM_WORLD) == -1);
    CHECK(shmem_team_create_ctx(team, 0, &context) != 0 && context == SHMEM_CTX_INVALID);
    CHECK(shmem_ctx_get_team(context, &other) != 0 && other == SHMEM_TEAM_INVALID);
    CHECK(shmem_ctx_get_team(SHMEM_CTX_DEFAULT, &other) == 0 && other == SHMEM_TEAM_WORLD);
    shmem_ctx_fence(context);
    shmem_ctx_quiet(context);
    shmem_ctx_destroy(context);
    shmem_team_destroy(team);
}

void test_teams(void) {
    strided();
    grid(2);
    grid(pes + 1);
    nodes();
    invalid_handles();
}
