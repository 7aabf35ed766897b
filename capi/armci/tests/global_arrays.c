/* global_arrays RANKS NODES: a program that knows only Global Arrays. */
#include <ga-mpi.h>
#include <ga.h>
#include <macdecls.h>

#include "check.h"

enum { N = 37 };

static int shape[] = {N, N}, first[] = {0, 0}, last[] = {N - 1, N - 1}, width[] = {N};
static double all[N][N];

static double entry(int row, int column) { return (row * 5 + column * 3) % 11 - 4; }

static void fill(int array) {
    EACH(row, N) EACH(column, N) all[row][column] = entry(row, column);
    if (GA_Nodeid() == GA_Nnodes() - 1) NGA_Put(array, first, last, all, width);
    GA_Sync();
}

static void check_multiple(int array, double factor) {
    ga_nbhdl_t handle;
    NGA_NbGet(array, first, last, all, width, &handle);
    NGA_NbWait(&handle);
    EACH(row, N) EACH(column, N) EQUAL(all[row][column], factor * entry(row, column));
}

static int matrix(void) {
    int array = NGA_Create(C_DBL, 2, shape, "matrix", NULL);
    fill(array);
    return array;
}

static void patches(void) {
    int array = matrix(), low[] = {me, 0}, high[] = {me, N - 1};
    double half = 0.5, line[N];
    NGA_Acc(array, first, last, all, width, &half);
    GA_Sync();
    check_multiple(array, 1 + half * ranks);
    GA_Sync();
    EACH(round, 20) {
        EACH(column, N) all[0][column] = round + column;
        NGA_Put(array, low, high, all, width);
        NGA_Acc(array, low, high, all, width, &half);
        NGA_Get(array, low, high, line, width);
        EACH(column, N) EQUAL(line[column], 1.5 * (round + column));
    }
    GA_Destroy(array);
}

static void algebra(void) {
    int a = matrix(), b = GA_Duplicate(a, "b"), product = GA_Duplicate(a, "product"), where[2];
    double squares = 0, largest;
    GA_Transpose(a, b);
    GA_Dgemm('n', 'n', N, N, N, 1, a, b, 0, product);
    NGA_Get(product, first, last, all, width);
    EACH(row, N) EACH(column, N) {
        double sum = 0;
        EACH(k, N) sum += entry(row, k) * entry(column, k);
        EQUAL(all[row][column], sum);
        squares += entry(row, column) * entry(row, column);
    }
    EQUAL(GA_Ddot(a, a), squares);
    NGA_Select_elem(a, "max", &largest, where);
    CHECK(largest == 6 && entry(where[0], where[1]) == 6);
    GA_Destroy(b);
    /* The other two are never freed. */
}

static void scattered_elements(void) {
    int array = matrix(), places[N][2], *list[N];
    double values[N], two = 2;
    EACH(at, N) {
        list[at] = places[at];
        places[at][0] = at * 7 % N, places[at][1] = at, values[at] = at;
    }
    if (me == 0) NGA_Scatter(array, values, list, N);
    GA_Sync();
    NGA_Scatter_acc(array, values, list, N, &two);
    GA_Sync();
    NGA_Gather(array, values, list, N);
    EACH(at, N) EQUAL(values[at], at * (1 + 2 * ranks));
    GA_Destroy(array);
}

/* Only one rank has a part of this array. */
static void counter_and_lock(void) {
    enum { TASKS = 100 };
    int one = 1, counter = NGA_Create(C_LONG, 1, &one, "counter", NULL);
    long sum = 0, task;
    GA_Zero(counter);
    while ((task = NGA_Read_inc(counter, first, 1)) < TASKS) sum += task;
    GA_Lgop(&sum, 1, "+");
    EQUAL(sum, TASKS * (TASKS - 1) / 2);
    GA_Zero(counter);
    CHECK(GA_Create_mutexes(1));
    EACH(round, 10) {
        GA_Lock(0);
        NGA_Get(counter, first, first, &task, NULL);
        task++;
        NGA_Put(counter, first, first, &task, NULL);
        GA_Unlock(0);
    }
    GA_Sync();
    EQUAL(NGA_Read_inc(counter, first, 0), 10 * ranks);
    CHECK(GA_Destroy_mutexes());
    GA_Destroy(counter);
}

static void ghost_cells(void) {
    int depth[] = {1, 1}, low[2], high[2], held[2], stride;
    int array = NGA_Create_ghosts(C_DBL, 2, shape, depth, "ghosts", NULL);
    double *cells;
    fill(array);
    GA_Update_ghosts(array);
    NGA_Distribution(array, me, low, high);
    NGA_Access_ghosts(array, held, &cells, &stride);
    EACH(row, held[0]) EACH(column, held[1]) {
        EQUAL(cells[row * stride + column],
              entry((low[0] + row + N - 1) % N, (low[1] + column + N - 1) % N));
    }
    NGA_Release_ghosts(array);
    GA_Destroy(array);
}

/* A copy on each node, whose ranks reach each other's parts by pointer. */
static void mirrored_array(void) {
    int array = NGA_Create_config(C_DBL, 2, shape, "mirrored", NULL, GA_Pgroup_get_mirror());
    double one = 1;
    EQUAL(GA_Cluster_nnodes(), nodes);
    GA_Zero(array);
    EACH(row, N) EACH(column, N) all[row][column] = entry(row, column);
    NGA_Acc(array, first, last, all, width, &one);
    GA_Sync();
    check_multiple(array, GA_Cluster_nprocs(GA_Cluster_nodeid()));
    GA_Merge_mirrored(array);
    check_multiple(array, ranks);
    GA_Destroy(array);
}

static void process_groups(void) {
    int members[ranks], size = 0, told, world = GA_Pgroup_get_default();
    for (int rank = me % 2; rank < ranks; rank += 2) members[size++] = rank;
    int group = GA_Pgroup_create(members, size), root = me;
    GA_Pgroup_set_default(group);
    MPI_Comm_size(GA_MPI_Comm_pgroup_default(), &told);
    EQUAL(told, size);
    GA_Pgroup_brdcst(group, &root, sizeof root, size - 1);
    EQUAL(root, members[size - 1]);
    int array = matrix();
    check_multiple(array, 1);
    GA_Destroy(array);
    GA_Pgroup_set_default(world);
    GA_Pgroup_destroy(group);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    join(argc, argv);
    GA_Initialize_ltd(100 << 20);
    CHECK(MA_init(C_DBL, 1 << 20, 1 << 20));
    patches();
    algebra();
    scattered_elements();
    counter_and_lock();
    ghost_cells();
    mirrored_array();
    process_groups();
    GA_Terminate();
    return MPI_Finalize();
}
