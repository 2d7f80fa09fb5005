/* What a program can do to memory that is still registered (upheaval.c). */
#include "suite.h"

/* A multiple of any page size. The part is where a partial change strikes. */
enum { GRAIN = 64 << 10, REGION = 8 * GRAIN, PART_START = 2 * GRAIN, PART_SIZE = 3 * GRAIN };
/* The seed of the pattern that the region holds by then. */
enum { FIRST = 1 };

struct upheaval {
    uint8_t *data;      /* the REGION bytes to register */
    uint8_t *view;      /* afterwards: where the program still sees all of those pages, if it does */
    uint8_t *successor; /* afterwards: other memory that has taken some of their addresses, if any has */
    size_t successor_size;
    void *block;
    int file;
};

/* The case names the way. */
struct upheaval prepare_upheaval(const struct side *side);
void cause_upheaval(const struct side *side, struct upheaval *upheaval);
