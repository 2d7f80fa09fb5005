/* Test memory: buffers between guard bytes, and patterns that depend on a seed and the offset. */
#define FIXTURE
#include "suite.h"

/* Not a whole page, so that guard bytes share their pages with registered ones. */
enum { GUARD = 192 };

static struct buffer *map_buffer(struct side *side, size_t lead, size_t size)
{
    struct buffer *buffer = own(side, KIND_BUFFER, calloc(1, sizeof *buffer));
    buffer->mapping_size = lead + size + GUARD;
    buffer->mapping = mmap(NULL, buffer->mapping_size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(buffer->mapping != MAP_FAILED);
    buffer->data = buffer->mapping + lead;
    buffer->size = size;
    blank(buffer->data - GUARD, GUARD);
    blank(buffer->data + size, GUARD);
    return buffer;
}

static struct buffer *registered(struct side *side, struct buffer *buffer, int access)
{
    buffer->mr = own(side, KIND_MR, ibv_reg_mr(side->options.pd, buffer->data, buffer->size, access));
    return buffer;
}

struct buffer *new_memory(struct side *side, size_t size)
{
    struct buffer *buffer = map_buffer(side, GUARD, size);
    blank(buffer->data, size);
    return buffer;
}

struct buffer *new_buffer(struct side *side, size_t size, int access)
{
    return registered(side, new_memory(side, size), access);
}

/* With --small-memory, every block but the first and the last two is one and the same memory. */
struct buffer *new_huge_buffer(struct side *side, size_t size)
{
    struct buffer *buffer = map_buffer(side, sysconf(_SC_PAGESIZE), size);
    madvise(buffer->mapping, buffer->mapping_size, MADV_HUGEPAGE); /* only for speed */
    if (settings.small_memory) {
        int block = memfd_create("huge", 0);
        REQUIRE(block >= 0 && ftruncate(block, HUGE_BLOCK) == 0);
        for (size_t offset = HUGE_BLOCK; offset + 2 * HUGE_BLOCK < size; offset += HUGE_BLOCK)
            REQUIRE(mmap(buffer->data + offset, HUGE_BLOCK, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, block, 0) !=
                    MAP_FAILED);
        close(block);
    }
    return registered(side, buffer, FULL_ACCESS);
}

void free_buffer(struct buffer *buffer)
{
    note("the guards of a buffer of %zu bytes", buffer->size);
    expect_blank(buffer->data - GUARD, GUARD);
    expect_blank(buffer->data + buffer->size, GUARD);
    munmap(buffer->mapping, buffer->mapping_size);
    free(buffer);
}

struct ibv_sge part(const struct buffer *buffer, size_t offset, size_t length)
{
    return (struct ibv_sge){.addr = (uintptr_t)buffer->data + offset, .length = length, .lkey = buffer->mr->lkey};
}

struct remote remote_of(const struct buffer *buffer)
{
    return (struct remote){(uintptr_t)buffer->data, buffer->mr->rkey};
}

struct remote at(struct remote remote, uint64_t offset)
{
    return (struct remote){remote.address + offset, remote.rkey};
}

struct remote swap_remote(struct side *side, struct remote mine)
{
    uint64_t words[] = {mine.address, mine.rkey};
    exchange(side, words, words, sizeof words);
    return (struct remote){words[0], words[1]};
}

static uint64_t pattern_word(uint64_t seed, size_t offset)
{
    uint64_t word = ((seed << 36) + offset + seed + 1) * 0x9e3779b97f4a7c15;
    return word ^ word >> 32;
}

void fill(uint8_t *data, size_t size, uint64_t seed)
{
    size_t offset = 0;
    for (; offset + 8 <= size; offset += 8)
        memcpy(data + offset, &(uint64_t){pattern_word(seed, offset)}, 8);
    memcpy(data + offset, &(uint64_t){pattern_word(seed, offset)}, size - offset);
}

void blank(uint8_t *data, size_t size) { memset(data, BLANK, size); }

static void expect_byte(const uint8_t *data, size_t offset, size_t size, uint8_t expected)
{
    if (data[offset] != expected)
        fail("byte %zu of %zu is %#04x, not %#04x", offset, size, data[offset], expected);
}

void expect_pattern(const uint8_t *data, size_t size, uint64_t seed)
{
    size_t offset = 0;
    for (uint64_t word; offset + 8 <= size; offset += 8) {
        memcpy(&word, data + offset, 8);
        if (word != pattern_word(seed, offset))
            break;
    }
    for (; offset < size; offset++) {
        uint64_t word = pattern_word(seed, offset - offset % 8);
        expect_byte(data, offset, size, ((uint8_t *)&word)[offset % 8]);
    }
}

void expect_bytes(const uint8_t *data, size_t size, uint8_t value)
{
    if (size && (data[0] != value || memcmp(data, data + 1, size - 1)))
        for (size_t offset = 0; offset < size; offset++)
            expect_byte(data, offset, size, value);
}

void expect_blank(const uint8_t *data, size_t size) { expect_bytes(data, size, BLANK); }

void expect_only(const struct buffer *buffer, size_t offset, size_t size, uint64_t seed)
{
    expect_blank(buffer->data, offset);
    expect_pattern(buffer->data + offset, size, seed);
    expect_blank(buffer->data + offset + size, buffer->size - offset - size);
}
