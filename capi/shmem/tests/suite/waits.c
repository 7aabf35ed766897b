/* The wait and test families. */
#include "suite.h"

#define IS_SIGNED(T) ((T)-1 < 1)

/* The previous PE supplies the words 1, 5, -1, 5. */
#define FAMILY(N, T, CALL) { \
    static T words[4]; \
    T values[4] = {1, 5, (T)-1, 5}, others[4] = {2, 5, 0, 6}; \
    const int only_fives[4] = {1, 0, 2, 0}, none[4] = {1, 1, 1, 1}; \
    size_t found[4]; \
    for (int at = 0; at < 4; at++) shmem_p(&words[at], values[at], next); \
    CALL(N, wait_until, &words[0], SHMEM_CMP_EQ, 1); \
    CHECK(CALL(N, wait_until_any, words, 4, NULL, SHMEM_CMP_EQ, (T)-1) == 2); \
    CHECK(CALL(N, wait_until_any_vector, words, 4, only_fives, SHMEM_CMP_EQ, others) == 1); \
    CALL(N, wait_until_all, words, 4, only_fives, SHMEM_CMP_GE, 5); \
    CALL(N, wait_until_all_vector, words, 4, NULL, SHMEM_CMP_EQ, values); \
    CHECK(CALL(N, wait_until_some, words, 4, found, NULL, SHMEM_CMP_EQ, 5) == 2 && found[0] == 1 && found[1] == 3); \
    CHECK(CALL(N, wait_until_some_vector, words, 4, found, only_fives, SHMEM_CMP_LT, others) == 1 && found[0] == 3); \
    CHECK(CALL(N, test, &words[2], SHMEM_CMP_LT, 0) == IS_SIGNED(T)); \
    CHECK(CALL(N, test, &words[1], SHMEM_CMP_LE, 5) && !CALL(N, test, &words[1], SHMEM_CMP_GT, 5)); \
    CHECK(CALL(N, test_all, words, 4, NULL, SHMEM_CMP_NE, 0) && !CALL(N, test_all, words, 4, NULL, SHMEM_CMP_NE, 1)); \
    CHECK(CALL(N, test_all_vector, words, 4, NULL, SHMEM_CMP_EQ, values)); \
    CHECK(!CALL(N, test_all_vector, words, 4, NULL, SHMEM_CMP_EQ, others)); \
    CHECK(CALL(N, test_any, words, 4, only_fives, SHMEM_CMP_EQ, 1) == SIZE_MAX); \
    CHECK(CALL(N, test_any_vector, words, 4, NULL, SHMEM_CMP_EQ, others) == 1); \
    CHECK(CALL(N, test_some, words, 4, found, NULL, SHMEM_CMP_EQ, 9) == 0); \
    CHECK(CALL(N, test_some_vector, words, 4, found, NULL, SHMEM_CMP_NE, others) == 3 && found[1] == 2); \
    CHECK(CALL(N, wait_until_any, words, 4, none, SHMEM_CMP_EQ, 9) == SIZE_MAX); \
    CHECK(CALL(N, wait_until_some, words, 0, found, NULL, SHMEM_CMP_EQ, 9) == 0); \
    CHECK(CALL(N, test_all, words, 4, none, SHMEM_CMP_EQ, 9) == 1); \
}
#define BOTH_FORMS(N, T) FAMILY(N, T, TYPED) FAMILY(N, T, GENERIC)

static void any_comes_to_every_word(void) {
    static int words[5] = {1, 1, 1, 1, 1};
    int seen = 0;
    for (int call = 0; call < 1000; call++) seen |= 1 << shmem_test_any(words, 5, NULL, SHMEM_CMP_EQ, 1);
    CHECK(seen == 31);
}

static void a_token_goes_round(void) {
    static long token;
    if (me != 0) shmem_long_wait(&token, 0);
    shmem_long_p(&token, token + 1, next);
    (shmem_wait)(&token, 0);
    (shmem_wait_until)(&token, SHMEM_CMP_EQ, previous + 1);
}

void test_waits(void) {
    AMO_TYPES(BOTH_FORMS)
    SHORT_TYPES(BOTH_FORMS)
    any_comes_to_every_word();
    a_token_goes_round();
}
