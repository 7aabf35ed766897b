/* ARMCI on farspan: the extensions of ARMCI-MPI. See armci.h for what holds for every call. */
#ifndef FARSPAN_ARMCIX_H
#define FARSPAN_ARMCIX_H

#include <stdint.h>

#include "armci.h"

/* Collective over `parent`. As MPI_Comm_split and MPI_Comm_dup. */
FARSPAN_ARMCI(int, ARMCIX_Group_split, (ARMCI_Group *parent, int color, int key, ARMCI_Group *group));
FARSPAN_ARMCI(int, ARMCIX_Group_dup, (ARMCI_Group *parent, ARMCI_Group *group));

/* A set of mutexes like that of ARMCI_Create_mutexes. There may be any number of sets. */
typedef struct armcix_mutex_hdl_s *armcix_mutex_hdl_t;

/* Collective over the group. The caller comes to own `count` mutexes. */
FARSPAN_ARMCI(armcix_mutex_hdl_t, ARMCIX_Create_mutexes_hdl, (int count, ARMCI_Group *group));
FARSPAN_ARMCI(int, ARMCIX_Destroy_mutexes_hdl, (armcix_mutex_hdl_t set));

/* `owner` is a world rank. */
FARSPAN_ARMCI(void, ARMCIX_Lock_hdl, (armcix_mutex_hdl_t set, int mutex, int owner));
/* 0 if it got the mutex, and else 1. */
FARSPAN_ARMCI(int, ARMCIX_Trylock_hdl, (armcix_mutex_hdl_t set, int mutex, int owner));
FARSPAN_ARMCI(void, ARMCIX_Unlock_hdl, (armcix_mutex_hdl_t set, int mutex, int owner));

/* Moves the caller's non-blocking operations along. Those of other ranks need no help. */
FARSPAN_ARMCI(void, ARMCIX_Progress, (void));

#endif
