/* Every call, used as it should be. Each file has the cases of one family. */
#include <armcix.h>

#include "../check.h"

typedef struct {
    const char *name;
    void (*run)(void);
} Case;

#define CASE(function) {#function, function}
#define END {NULL, NULL}

extern const Case transfer_cases[], shape_cases[], order_cases[], memory_cases[], group_cases[],
    message_cases[];

/* Each rank's part of an allocation that is zeroed before each case. */
enum { MOST_RANKS = 16, WINDOW_BYTES = 1 << 20 };
extern void *window[MOST_RANKS];

#define AT(type, rank) ((type *)window[rank])
