/* ARMCI on farspan: messages and collectives. See armci.h for what holds for every call. */
#ifndef FARSPAN_ARMCI_MESSAGE_H
#define FARSPAN_ARMCI_MESSAGE_H

#include "armci.h"

/* Whom a collective involves: all ranks, those on the caller's node, or the first on each node.
 * With SCOPE_MASTERS the other ranks may call too, and nothing happens to them. */
enum armci_scope_e { SCOPE_ALL, SCOPE_NODE, SCOPE_MASTERS };

enum armci_type_e { ARMCI_INT, ARMCI_LONG, ARMCI_LONG_LONG, ARMCI_FLOAT, ARMCI_DOUBLE };

/* ---- Calls that need only MPI to be running ---- */

/* Collective. They start and end MPI, unless the program has. */
farspan_armci(void, armci_msg_init, (int *argc, char ***argv));
farspan_armci(void, armci_msg_finalize, (void));
/* Ends the job. */
farspan_armci(void, armci_msg_abort, (int code));

farspan_armci(int, armci_msg_me, (void));
farspan_armci(int, armci_msg_nproc, (void));
/* Seconds since some moment in the past. */
farspan_armci(double, armci_timer, (void));

/* Blocking two-sided messages. `bytes`, if not null, gets the length of what was received, and
 * armci_msg_rcvany returns the sender. */
farspan_armci(void, armci_msg_snd, (int tag, void *buffer, int bytes, int target));
farspan_armci(void, armci_msg_rcv, (int tag, void *buffer, int room, int *bytes, int source));
farspan_armci(int, armci_msg_rcvany, (int tag, void *buffer, int room, int *bytes));

/* Collective. Like ARMCI_Barrier, it completes the caller's operations. */
farspan_armci(void, armci_msg_barrier, (void));

/* ---- Collectives ----
 *
 * Each is collective over the world, or over its scope and group. Results are there on return. */

farspan_armci(void, armci_msg_group_barrier, (ARMCI_Group *group));

/* `root` is a world rank, also for a group. */
farspan_armci(void, armci_msg_bcast, (void *buffer, int bytes, int root));
farspan_armci(void, armci_msg_brdcst, (void *buffer, int bytes, int root));
farspan_armci(void, armci_msg_bcast_scope, (int scope, void *buffer, int bytes, int root));
farspan_armci(void, armci_msg_group_bcast_scope,
              (int scope, void *buffer, int bytes, int root, ARMCI_Group *group));
/* On the caller's node, from its first rank. */
farspan_armci(void, armci_msg_clus_brdcst, (void *buffer, int bytes));
/* Among the `count` members of `group` that start with the member `first`, from that one. */
farspan_armci(void, armci_grp_clus_brdcst,
              (void *buffer, int bytes, int first, int count, ARMCI_Group *group));

/* Reductions in place, with the result on every rank. `op` begins with +, *, max, min, absmax or
 * absmin; with && or land, || or lor; or, for the bits of integers, with & or band, |, bor or or. */
farspan_armci(void, armci_msg_igop, (int *values, int count, char *op));
farspan_armci(void, armci_msg_lgop, (long *values, int count, char *op));
farspan_armci(void, armci_msg_llgop, (long long *values, int count, char *op));
farspan_armci(void, armci_msg_fgop, (float *values, int count, char *op));
farspan_armci(void, armci_msg_dgop, (double *values, int count, char *op));
farspan_armci(void, armci_msg_gop_scope, (int scope, void *values, int count, char *op, int type));
farspan_armci(void, armci_msg_reduce, (void *values, int count, char *op, int type));
farspan_armci(void, armci_msg_reduce_scope,
              (int scope, void *values, int count, char *op, int type));

/* The same on the caller's node. */
farspan_armci(void, armci_msg_clus_igop, (int *values, int count, char *op));
farspan_armci(void, armci_msg_clus_lgop, (long *values, int count, char *op));
farspan_armci(void, armci_msg_clus_llgop, (long long *values, int count, char *op));
farspan_armci(void, armci_msg_clus_fgop, (float *values, int count, char *op));
farspan_armci(void, armci_msg_clus_dgop, (double *values, int count, char *op));

/* The same in a group. */
farspan_armci(void, armci_msg_group_igop, (int *values, int count, char *op, ARMCI_Group *group));
farspan_armci(void, armci_msg_group_lgop, (long *values, int count, char *op, ARMCI_Group *group));
farspan_armci(void, armci_msg_group_llgop,
              (long long *values, int count, char *op, ARMCI_Group *group));
farspan_armci(void, armci_msg_group_fgop, (float *values, int count, char *op, ARMCI_Group *group));
farspan_armci(void, armci_msg_group_dgop,
              (double *values, int count, char *op, ARMCI_Group *group));
farspan_armci(void, armci_msg_group_gop_scope,
              (int scope, void *values, int count, char *op, int type, ARMCI_Group *group));

/* A record starts with a value of `type`. Every rank gets the record with the "max" or "min" value
 * among the ranks that contribute; of equal ones, the lowest rank's. */
farspan_armci(void, armci_msg_sel, (void *record, int bytes, char *op, int type, int contributes));
farspan_armci(void, armci_msg_sel_scope,
              (int scope, void *record, int bytes, char *op, int type, int contributes));

/* Each of the `count` ranks has set its own element of `addresses`, and gets the others'. */
farspan_armci(void, armci_exchange_address, (void *addresses[], int count));
farspan_armci(void, armci_exchange_address_grp, (void *addresses[], int count, ARMCI_Group *group));

/* Not collective. The caller's place in a binary tree over `scope`; -1 stands for no rank. */
farspan_armci(void, armci_msg_bintree, (int scope, int *root, int *up, int *left, int *right));

#endif
