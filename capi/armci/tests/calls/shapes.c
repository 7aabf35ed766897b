/* Random strided and vector transfers, against plain loops. Only one rank writes to each. */
#include "calls.h"

enum { WORDS = 4096, WORD = sizeof(int), MOST_LEVELS = 8, ROUNDS = 120 };
enum Verb { PUT, GET, ACCUMULATE };

static int scale = 3;
static int local[WORDS], local_model[WORDS], remote_model[WORDS];

static void start_models(void) {
    memset(remote_model, 0, sizeof remote_model);
    EACH(at, WORDS) local[at] = local_model[at] = random_below(100);
}

static void model_row(enum Verb verb, int here, int there, int words) {
    EACH(at, words) {
        int *mine = &local_model[here + at], *theirs = &remote_model[there + at];
        if (verb == GET) *mine = *theirs % 1000;
        else *theirs = verb == PUT ? *mine : *theirs + scale * *mine;
    }
}

/* The remote side is `parts` equal pieces. Sums are kept small, so that none overflows. */
static void compare_with_models(int *const pieces[], int parts) {
    int remote[WORDS], words = WORDS / parts;
    EACH(part, parts) ARMCI_Get(pieces[part], remote + part * words, words * WORD, next);
    CHECK(!memcmp(remote, remote_model, sizeof remote));
    EACH(at, WORDS) local[at] %= 1000;
    CHECK(!memcmp(local, local_model, sizeof local));
}

/* Strides need not divide one another, rows may overlap, and a stride that is not used is junk. */
static int random_stride(int count) { return count == 1 ? -12345 : WORD * random_below(150); }

static int row_start(int row, int levels, const int *count, const int *strides) {
    int bytes = 0;
    EACH(level, levels) {
        bytes += row % count[level + 1] * strides[level];
        row /= count[level + 1];
    }
    return bytes / WORD;
}

static void strided_transfers_match_loops(void) {
    start_models();
    EACH(round, ROUNDS) {
        int levels = round % (MOST_LEVELS + 1), count[MOST_LEVELS + 1], rows = 1;
        int near[MOST_LEVELS], far[MOST_LEVELS], here = random_below(99), there = random_below(99);
        count[0] = WORD * random_below(40);
        EACH(level, levels) {
            rows *= count[level + 1] = random_below(60) ? 1 + random_below(levels > 4 ? 2 : 5) : 0;
            near[level] = random_stride(count[level + 1]);
            far[level] = random_stride(count[level + 1]);
        }
        enum Verb verb = random_below(3);
        EACH(row, rows) {
            model_row(verb, here + row_start(row, levels, count, near),
                      there + row_start(row, levels, count, far), count[0] / WORD);
        }

        int *mine = local + here, *theirs = AT(int, next) + there, blocks = random_below(2);
        int *ours = levels ? near : NULL, *others = levels ? far : NULL;
        armci_hdl_t handle;
        ARMCI_INIT_HANDLE(&handle);
#define EITHER(Call, ...) \
    (blocks ? ARMCI_##Call(__VA_ARGS__, next) : ARMCI_Nb##Call(__VA_ARGS__, next, &handle))
        if (verb == PUT) EITHER(PutS, mine, ours, theirs, others, count, levels);
        else if (verb == GET) EITHER(GetS, theirs, others, mine, ours, count, levels);
        else EITHER(AccS, ARMCI_ACC_INT, &scale, mine, ours, theirs, others, count, levels);
        memset(count, -1, sizeof count);
        memset(near, -1, sizeof near);
        ARMCI_Wait(&handle);
        compare_with_models(&(int *){window[next]}, 1);
    }
}

static void vectors_span_allocations_in_list_order(void) {
    enum { HALF = WORDS / 2, MOST_LISTS = 3, MOST_SEGMENTS = 50 };
    void *second[MOST_RANKS];
    ARMCI_Malloc(second, HALF * WORD);
    memset(second[me], 0, HALF * WORD);
    ARMCI_Barrier();
    int *const pieces[] = {window[next], second[next]};
    start_models();
    EACH(round, ROUNDS / 2) {
        void *mine[MOST_LISTS][MOST_SEGMENTS], *theirs[MOST_LISTS][MOST_SEGMENTS];
        armci_giov_t lists[MOST_LISTS];
        int count = random_below(MOST_LISTS + 1), run = 1 + random_below(2 * MOST_SEGMENTS);
        enum Verb verb = random_below(3);
        EACH(list, count) {
            int words = random_below(20), segments = random_below(MOST_SEGMENTS + 1);
            EACH(segment, segments) {
                int piece = (round + segment / run) % 2;
                int here = random_below(300), there = random_below(300);
                mine[list][segment] = local + here;
                theirs[list][segment] = pieces[piece] + there;
                model_row(verb, here, piece * HALF + there, words);
            }
            void **src = verb == GET ? theirs[list] : mine[list];
            void **dst = verb == GET ? mine[list] : theirs[list];
            lists[list] = (armci_giov_t){src, dst, words * WORD, segments};
        }

        int blocks = random_below(2);
        armci_hdl_t handle;
        ARMCI_INIT_HANDLE(&handle);
        if (verb == PUT) EITHER(PutV, lists, count);
        else if (verb == GET) EITHER(GetV, lists, count);
        else EITHER(AccV, ARMCI_ACC_INT, &scale, lists, count);
        memset(mine, 0, sizeof mine);
        memset(theirs, 0, sizeof theirs);
        ARMCI_Wait(&handle);
        compare_with_models(pieces, 2);
    }
    ARMCI_Free(second[me]);
}

static void rows_are_packed_and_unpacked(void) {
    char rows[] = "ab-cd--ef-gh", packed[9] = {0};
    int count[] = {2, 2, 2}, strides[] = {3, 7};
    armci_write_strided(rows, 2, strides, count, packed);
    CHECK(!strcmp(packed, "abcdefgh"));
    armci_read_strided(rows, 2, strides, count, "12345678");
    CHECK(!strcmp(rows, "12-34--56-78"));
}

const Case shape_cases[] = {
    CASE(strided_transfers_match_loops),
    CASE(vectors_span_allocations_in_list_order),
    CASE(rows_are_packed_and_unpacked),
    END,
};
