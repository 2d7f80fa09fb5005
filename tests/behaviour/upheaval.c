/* What a program can do to memory that is still registered. */
#include "upheaval.h"

#include <malloc.h>
#include <sys/shm.h>
#include <sys/syscall.h>

/* These blocks are used after they were freed, which is the point. */
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wuse-after-free"

enum { OPEN = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static uint8_t *map(void *where, size_t size, int flags, int file)
{
    uint8_t *pages = mmap(where, size, OPEN, flags, file, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

/* Gives the addresses to new memory, unless something else has been quicker. */
static void succeed(struct upheaval *it, uint8_t *start, size_t size)
{
    uint8_t *pages = map(start, size, ANONYMOUS, -1);
    it->successor = pages;
    it->successor_size = size;
}

static void private_pages(struct upheaval *it) { it->data = map(NULL, REGION, ANONYMOUS, -1); }

static void locked_pages(struct upheaval *it)
{
    private_pages(it);
    if (mlock(it->data, REGION))
        skip("no memory can be locked");
}

static void file_pages(struct upheaval *it, int flags)
{
    it->file = memfd_create("upheaval", 0);
    CHECK_OK(ftruncate(it->file, REGION));
    it->data = map(NULL, REGION, flags, it->file);
}

static void private_file(struct upheaval *it) { file_pages(it, MAP_PRIVATE); }

static void shared_file(struct upheaval *it)
{
    file_pages(it, MAP_SHARED);
    it->view = map(NULL, REGION, MAP_SHARED, it->file);
}

static void segment(struct upheaval *it)
{
    int id = shmget(IPC_PRIVATE, REGION, 0600);
    if (id < 0)
        skip("there is no System V shared memory");
    it->data = shmat(id, NULL, 0);
    it->view = shmat(id, NULL, 0);
    CHECK_OK(shmctl(id, IPC_RMID, NULL));
}

static bool is_glibcs_malloc(void)
{
    void *smallest = malloc(1);
    size_t size = malloc_usable_size(smallest);
    free(smallest);
    return size == 3 * sizeof(size_t);
}

/* glibc gives a block a mapping to itself only if the heap has no room, so that is used up first. */
static void block_aligned_to(struct upheaval *it, size_t alignment)
{
    mallopt(M_MMAP_THRESHOLD, 128 * KIB);
    size_t mapped = mallinfo2().hblks;
    do
        it->block = it->data = aligned_alloc(alignment, REGION);
    while (is_glibcs_malloc() && mallinfo2().hblks == mapped);
}

static void mapped_block(struct upheaval *it) { block_aligned_to(it, 16); }
static void aligned_block(struct upheaval *it) { block_aligned_to(it, GRAIN); }

/* The region is the end of the heap's last block. A hole before it serves the library's own needs. */
static void top_of_the_heap(struct upheaval *it)
{
    if (!is_glibcs_malloc())
        skip("malloc is not glibc's");
    CHECK(mallopt(M_MMAP_THRESHOLD, 16 * MIB));
    void *volatile hole = malloc(2 * REGION), *volatile fence = malloc(3 * REGION);
    it->block = malloc(3 * REGION);
    it->data = (uint8_t *)it->block + 2 * REGION;
    free(hole);
    it->successor = fence; /* only keeps it reachable */
}

static void unmap(struct upheaval *it)
{
    CHECK_OK(munmap(it->data, REGION));
    succeed(it, it->data, REGION);
}

static void unmap_part(struct upheaval *it)
{
    CHECK_OK(munmap(it->data + PART_START, PART_SIZE));
    succeed(it, it->data + PART_START, PART_SIZE);
}

static void unmap_piecemeal(struct upheaval *it)
{
    for (size_t page = getpagesize(), first = 0; first <= page; first += page)
        for (size_t offset = first; offset < REGION; offset += 2 * page)
            map(it->data + offset, page, ANONYMOUS | MAP_FIXED, -1);
    it->successor = it->data, it->successor_size = REGION;
}

static void unmap_by_number(struct upheaval *it)
{
    CHECK_OK(syscall(SYS_munmap, it->data, REGION));
    succeed(it, it->data, REGION);
}

static void map_on_top(struct upheaval *it)
{
    it->successor = map(it->data + PART_START, it->successor_size = PART_SIZE, ANONYMOUS | MAP_FIXED, -1);
}

static void fail_to_map_on_top(struct upheaval *it)
{
    CHECK(mmap(it->data, REGION, OPEN, MAP_SHARED | MAP_FIXED, -1, 0) == MAP_FAILED && errno == EBADF);
    it->view = it->data;
}

static void move(struct upheaval *it)
{
    it->view = map(NULL, 2 * REGION, ANONYMOUS, -1);
    CHECK(mremap(it->data, REGION, 2 * REGION, MREMAP_MAYMOVE | MREMAP_FIXED, it->view) == it->view);
    succeed(it, it->data, REGION);
}

static void shrink(struct upheaval *it)
{
    CHECK(mremap(it->data, REGION, PART_START, 0) == it->data);
    succeed(it, it->data + PART_START, REGION - PART_START);
}

static void move_onto(struct upheaval *it)
{
    uint8_t *other = map(NULL, it->successor_size = REGION, ANONYMOUS, -1);
    it->successor = mremap(other, REGION, REGION, MREMAP_MAYMOVE | MREMAP_FIXED, it->data);
    CHECK(it->successor == it->data);
}

static void discard(struct upheaval *it)
{
    CHECK_OK(madvise(it->successor = it->data + PART_START, it->successor_size = PART_SIZE, MADV_DONTNEED));
    expect_bytes(it->successor, PART_SIZE, 0);
}

static void discard_shared(struct upheaval *it)
{
    CHECK_OK(madvise(it->data, REGION, MADV_DONTNEED));
    it->view = it->data;
}

static void fail_to_discard(struct upheaval *it)
{
    if (madvise(it->view = it->data, REGION, MADV_DONTNEED) == 0)
        skip("mlock is a sanitizer's, and locks nothing");
    CHECK_EQ(errno, EINVAL);
}

static void free_lazily(struct upheaval *it)
{
    CHECK_OK(madvise(it->data, REGION, MADV_FREE));
    madvise(it->data, REGION, MADV_PAGEOUT);
}

static void punch_out(struct upheaval *it)
{
    CHECK_OK(madvise(it->successor = it->data, it->successor_size = REGION, MADV_REMOVE));
    it->view = NULL;
}

static void make_read_only(struct upheaval *it) { CHECK_OK(mprotect(it->view = it->data, REGION, PROT_READ)); }
static void forbid(struct upheaval *it) { CHECK_OK(mprotect(it->data, REGION, PROT_NONE)); }
static void forbid_part(struct upheaval *it) { CHECK_OK(mprotect(it->data + PART_START, PART_SIZE, PROT_NONE)); }

static void forbid_and_allow(struct upheaval *it)
{
    forbid_part(it);
    CHECK_OK(mprotect(it->view = it->data, REGION, OPEN));
}

static void forbid_and_unmap(struct upheaval *it)
{
    forbid_part(it);
    unmap(it);
}

static void detach(struct upheaval *it)
{
    CHECK_OK(shmdt(it->data));
    succeed(it, it->data, REGION);
}

static void free_block(struct upheaval *it)
{
    free(it->block);
    it->successor = malloc(it->successor_size = REGION);
}

static void grow_block(struct upheaval *it)
{
    /* glibc moves the pages, and others copy them. */
    it->block = realloc(it->block, 64 * MIB);
    expect_pattern(it->block, REGION, FIRST);
    it->view = is_glibcs_malloc() ? it->block : NULL;
    it->successor = malloc(it->successor_size = REGION);
}

static void shrink_block(struct upheaval *it)
{
    it->block = realloc(it->block, 1000);
    it->successor = malloc(it->successor_size = REGION - GRAIN);
}

static void trim(struct upheaval *it)
{
    size_t before = mallinfo2().arena;
    free(it->block);
    CHECK(mallinfo2().arena <= before - 2 * REGION);
    it->successor = malloc(it->successor_size = 3 * REGION);
}

static const struct way {
    const char *name;
    void (*prepare)(struct upheaval *), (*cause)(struct upheaval *);
} ways[] = {
    {"munmap", private_pages, unmap},
    {"munmap_part", private_pages, unmap_part},
    {"munmap_locked", locked_pages, unmap},
    {"munmap_private_file", private_file, unmap},
    {"munmap_shared", shared_file, unmap_part},
    {"syscall", private_pages, unmap_by_number},
    {"mmap", private_pages, map_on_top},
    {"mmap_each_page", private_pages, unmap_piecemeal},
    {"mmap_fails", private_pages, fail_to_map_on_top},
    {"mremap", private_pages, move},
    {"mremap_shrinks", private_pages, shrink},
    {"mremap_onto", private_pages, move_onto},
    {"madvise", private_pages, discard},
    {"madvise_shared", shared_file, discard_shared},
    {"madvise_fails", locked_pages, fail_to_discard},
    {"madvise_free", private_pages, free_lazily},
    {"madvise_remove", shared_file, punch_out},
    {"mprotect", private_pages, make_read_only},
    {"mprotect_part", private_pages, forbid_part},
    {"mprotect_shared", shared_file, forbid},
    {"mprotect_undone", private_pages, forbid_and_allow},
    {"mprotect_munmap", private_pages, forbid_and_unmap},
    {"shmdt", segment, detach},
    {"free", mapped_block, free_block},
    {"free_aligned", aligned_block, free_block},
    {"free_trims", top_of_the_heap, trim},
    {"realloc", mapped_block, grow_block},
    {"realloc_shrinks", mapped_block, shrink_block},
};

static const struct way *way_of(const struct side *side)
{
    for (size_t i = 0; i < COUNT(ways); i++)
        if (strcmp(ways[i].name, side->case_name) == 0)
            return &ways[i];
    fail("there is no such way");
}

struct upheaval prepare_upheaval(const struct side *side)
{
    struct upheaval upheaval = {0};
    way_of(side)->prepare(&upheaval);
    return upheaval;
}

void cause_upheaval(const struct side *side, struct upheaval *upheaval) { way_of(side)->cause(upheaval); }
