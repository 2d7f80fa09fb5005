/* Registered memory in hosts that have fault handlers, threads, plugins and memory hooks of their own. */
#include "endpoint.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/syscall.h>

enum { SIZE = 1 << 20, OPEN = PROT_READ | PROT_WRITE };

static struct endpoint self, peer;

static void begin(void) { make_pair(open_first_device(), &self, &peer); }

static unsigned char *map(int flags, int file)
{
	unsigned char *pages = mmap(NULL, SIZE, OPEN, flags, file, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

/* Makes `size` bytes at `start` the target of this end's requests. */
static void aim_at(void *start, size_t size)
{
	struct ibv_mr *mr = ibv_reg_mr(peer.pd, start, size, ALL_ACCESS);
	CHECK(mr);
	self.peer.buffer = (uintptr_t)start, self.peer.rkey = mr->rkey;
}

static enum ibv_wc_status perform(enum ibv_wr_opcode opcode, uint32_t length)
{
	CHECK(post(&self, opcode, length) == 0);
	return next_completion(self.send_cq).status;
}

static void expect_round_trip(uint32_t length)
{
	fill(&self, length, 7);
	CHECK(perform(IBV_WR_RDMA_WRITE, length) == IBV_WC_SUCCESS);
	memset(self.buffer, 0, length);
	CHECK(perform(IBV_WR_RDMA_READ, length) == IBV_WC_SUCCESS);
	expect_filled(&self, length, 7);
}

static void expect_all(const volatile unsigned char *bytes, size_t size, unsigned char value)
{
	for (size_t i = 0; i < size; i++)
		CHECK(bytes[i] == value);
}

static void aim_at_a_truncated_file(void)
{
	int file = memfd_create("truncated", 0);
	CHECK(ftruncate(file, SIZE) == 0);
	aim_at(map(MAP_SHARED, file), SIZE);
	CHECK(ftruncate(file, 0) == 0);
}

static sigjmp_buf escape;
static void *volatile faulted_at;

static void leave(int signal, siginfo_t *info, void *context)
{
	(void)context;
	faulted_at = info->si_addr;
	siglongjmp(escape, signal);
}

static void handle_faults(void (*handler)(int, siginfo_t *, void *))
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = SA_SIGINFO }, now;
	CHECK(sigaction(SIGSEGV, &action, NULL) == 0 && sigaction(SIGBUS, &action, NULL) == 0);
	CHECK(sigaction(SIGBUS, NULL, &now) == 0 && now.sa_sigaction == handler);
}

static void each_fault_goes_to_whom_it_belongs(void)
{
	for (volatile int is_first = 0; is_first < 2; is_first++) {
		pid_t child;
		fork_peer(&child);
		if (child) {
			expect_clean_exit(child);
			continue;
		}
		if (is_first)
			handle_faults(leave);
		begin();
		aim_at_a_truncated_file();
		if (!is_first)
			handle_faults(leave);
		CHECK(sigsetjmp(escape, 1) == 0);
		CHECK(perform(IBV_WR_RDMA_WRITE, 5000) == IBV_WC_REM_ACCESS_ERR);
		int signal = sigsetjmp(escape, 1);
		if (!signal)
			*(volatile char *)self.peer.buffer = 1;
		CHECK(signal == SIGBUS && faulted_at == (void *)self.peer.buffer);
		_exit(0);
	}
}

static void the_programs_own_fault_still_ends_it(void)
{
	pid_t child;
	int status;
	fork_peer(&child);
	if (!child) {
		begin();
		self.peer.buffer = 0;
		*(volatile char *)self.peer.buffer = 1;
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

static volatile int barriers;

static void open_the_page(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)context;
	barriers++;
	CHECK(mprotect((void *)((uintptr_t)info->si_addr & -getpagesize()), getpagesize(), OPEN) == 0);
}

/* A garbage collector's: it sees the program's writes, and not the device's. */
static void a_write_barrier_works(void)
{
	begin();
	handle_faults(open_the_page);
	volatile unsigned char *pages = map(MAP_PRIVATE | MAP_ANONYMOUS, -1);
	aim_at((void *)pages, SIZE);
	for (int round = 1; round <= 3; round++) {
		CHECK(mprotect((void *)pages, SIZE, PROT_READ) == 0);
		pages[SIZE / 2] = 0;
		expect_round_trip(SIZE);
		CHECK(memcmp((void *)pages, self.buffer, SIZE) == 0 && barriers == round);
	}
}

static void *read_from_a_truncated_file(void *unused)
{
	/* The source of a READ is the peer's concern, and that of a WRITE this thread's. */
	self.buffer = (void *)self.peer.buffer;
	self.mr->lkey = self.peer.rkey;
	self.peer = address_of(&peer);
	CHECK(perform(IBV_WR_RDMA_WRITE, 64) == IBV_WC_LOC_PROT_ERR);
	return unused;
}

static void a_worker_that_blocks_every_signal_survives(void)
{
	begin();
	sigset_t all;
	sigfillset(&all);
	CHECK(pthread_sigmask(SIG_BLOCK, &all, NULL) == 0);
	unsigned char *pages = map(MAP_PRIVATE | MAP_ANONYMOUS, -1);
	aim_at(pages, SIZE);
	CHECK(mprotect(pages, SIZE / 2, PROT_NONE) == 0 && munmap(pages + SIZE / 4, SIZE / 2) == 0);
	expect_round_trip(SIZE);

	struct ibv_pd *peers = peer.pd;
	peer.pd = self.pd;
	aim_at_a_truncated_file();
	peer.pd = peers;
	CHECK(pthread_sigmask(SIG_BLOCK, &all, NULL) == 0);
	pthread_t worker;
	CHECK(pthread_create(&worker, NULL, read_from_a_truncated_file, NULL) == 0 && pthread_join(worker, NULL) == 0);
}

static void *free_in_an_arena_of_its_own(void *unused)
{
	void *volatile hole = malloc(SIZE / 8), *volatile fence = malloc(SIZE / 4);
	unsigned char *block = malloc(3 * SIZE);
	free(hole);
	aim_at(block + 2 * SIZE, SIZE);
	free(block);
	block = memset(malloc(3 * SIZE), 1, 3 * SIZE);
	expect_round_trip(SIZE);
	expect_all(block, 3 * SIZE, 1);
	free(block), free(fence);
	return unused;
}

static void a_threads_heap_is_trimmed(void)
{
	CHECK(mallopt(M_MMAP_THRESHOLD, 16 * SIZE));
	begin();
	pthread_t worker;
	CHECK(pthread_create(&worker, NULL, free_in_an_arena_of_its_own, NULL) == 0 && pthread_join(worker, NULL) == 0);
}

/* The block's pages go only when its neighbour is freed or the heap is trimmed, which nothing announces. */
static void *free_and_trim_later(void *by_call)
{
	void *volatile hole = malloc(SIZE), *volatile fence = malloc(3 * SIZE);
	unsigned char *block = memset(malloc(3 * SIZE), 2, 3 * SIZE), *volatile neighbour = malloc(3 * SIZE);
	free(hole);
	aim_at(block + SIZE, SIZE);
	free(block);
	if (by_call)
		malloc_trim(0);
	else
		free(neighbour);
	block = memset(malloc(3 * SIZE), 1, 3 * SIZE);
	CHECK(perform(IBV_WR_RDMA_WRITE, SIZE) == IBV_WC_REM_ACCESS_ERR);
	expect_all(block, 3 * SIZE, 1);
	free(block), free(fence);
	return NULL;
}

static void a_later_call_trims_the_heap(void)
{
	for (int way = 0; way < 4; way++) {
		pid_t child;
		pthread_t worker;
		void *by_call = way & 1 ? &way : NULL;
		fork_peer(&child);
		if (child) {
			expect_clean_exit(child);
			continue;
		}
		begin();
		CHECK(mallopt(M_MMAP_THRESHOLD, 16 * SIZE));
		if (way & 2)
			CHECK(pthread_create(&worker, NULL, free_and_trim_later, by_call) == 0 && pthread_join(worker, NULL) == 0);
		else
			free_and_trim_later(by_call);
		_exit(0);
	}
}

static void trimming_leaves_live_regions_alone(void)
{
	begin();
	CHECK(mallopt(M_MMAP_THRESHOLD, 16 * SIZE));
	unsigned char *volatile before = malloc(SIZE), *block = calloc(1, SIZE), *volatile after = malloc(SIZE);
	aim_at(block, SIZE);
	free(before), free(after);
	malloc_trim(0);
	expect_round_trip(SIZE);
	CHECK(memcmp(block, self.buffer, SIZE) == 0);
}

/* Nothing of ours may settle in a hole that the program still thinks of as its own. */
static void a_hole_is_mapped_over(void)
{
	begin();
	for (size_t size = getpagesize(); size < SIZE; size *= 8) {
		unsigned char *pages = map(size > 64 << 10 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED | MAP_ANONYMOUS, -1);
		aim_at(pages, size);
		CHECK(munmap(pages + size, SIZE - size) == 0 && munmap(pages, SIZE) == 0);
		CHECK(mmap(pages, SIZE, OPEN, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == pages);
		expect_round_trip(size);
		expect_all(pages, SIZE, 0);
	}
}

static void the_break_moves_down(void)
{
	begin();
	unsigned char *start = sbrk(2 * SIZE);
	aim_at(start + SIZE, SIZE);
	CHECK(sbrk(-2 * SIZE) == start + 2 * SIZE && sbrk(2 * SIZE) == start);
	memset(start, 1, 2 * SIZE);
	expect_round_trip(SIZE);
	expect_all(start, 2 * SIZE, 1);
}

static void a_plugin_is_unloaded(void)
{
	begin();
	void *plugin = dlopen("./plugin.so", RTLD_NOW);
	aim_at(dlsym(plugin, "buffer"), SIZE);
	CHECK(dlclose(plugin) == 0 && (plugin = dlopen("./plugin.so", RTLD_NOW)));
	fill(&self, SIZE, 1);
	CHECK(perform(IBV_WR_RDMA_WRITE, SIZE) == IBV_WC_REM_ACCESS_ERR);
	expect_all(dlsym(plugin, "buffer"), SIZE, 0);
}

static void a_child_leaves_its_parents_pages_alone(void)
{
	begin();
	unsigned char *pages = map(MAP_PRIVATE | MAP_ANONYMOUS, -1);
	aim_at(pages, SIZE);
	pid_t child;
	fork_peer(&child);
	if (!child)
		_exit(munmap(pages, SIZE));
	expect_clean_exit(child);
	expect_round_trip(SIZE);
	CHECK(memcmp(pages, self.buffer, SIZE) == 0);
}

static long mapped_pages(void)
{
	long pages;
	FILE *file = fopen("/proc/self/statm", "r");
	CHECK(fscanf(file, "%ld", &pages) == 1 && fclose(file) == 0);
	return pages;
}

static void kept_pages_go_with_their_region(void)
{
	begin();
	long before = mapped_pages();
	for (int round = 0; round < 200; round++) {
		unsigned char *pages = map(round % 2 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED | MAP_ANONYMOUS, -1);
		struct ibv_mr *mr = ibv_reg_mr(peer.pd, pages, SIZE, ALL_ACCESS);
		CHECK(munmap(pages, getpagesize()) == 0 && munmap(pages, SIZE) == 0 && ibv_dereg_mr(mr) == 0);
	}
	/* Our thread may have got its arena meanwhile. */
	CHECK((mapped_pages() - before) * getpagesize() < 150 * SIZE);
}

/* The caller provides a mount namespace. */
static void a_file_system_without_room_is_refused(void)
{
	CHECK(mount("small", "/mnt", "tmpfs", 0, "size=256k") == 0);
	int file = open("/mnt/segment", O_CREAT | O_RDWR, 0600);
	CHECK(ftruncate(file, SIZE) == 0);
	struct ibv_pd *pd = ibv_alloc_pd(open_first_device());
	unsigned char *pages = map(MAP_SHARED, file);
	CHECK(ibv_reg_mr(pd, pages, 128 << 10, ALL_ACCESS));
	CHECK_NULL(ibv_reg_mr(pd, pages, SIZE, ALL_ACCESS), EFAULT);
}

static volatile size_t unmapped_bytes;

static void count_unmapped(int type, const size_t event[2], void *unused)
{
	(void)type, (void)unused;
	unmapped_bytes += event[1];
}

/* A registration cache is safe only if it hears of every unmapping, malloc's own too. */
static void ucx_still_sees_every_unmapping(void)
{
	enum { UCM_EVENT_VM_UNMAPPED = 1 << 17 };
	int (*set_handler)(int, int, void *, void *) = dlsym(RTLD_DEFAULT, "ucm_set_event_handler");
	CHECK(set_handler && set_handler(UCM_EVENT_VM_UNMAPPED, 0, count_unmapped, NULL) == 0);
	CHECK(mallopt(M_MMAP_THRESHOLD, SIZE / 2));
	begin();
	for (int way = 0; way < 3; way++) {
		unsigned char *block = way == 0 ? map(MAP_PRIVATE | MAP_ANONYMOUS, -1) : malloc(SIZE);
		aim_at(block, SIZE);
		unmapped_bytes = 0;
		if (way == 0)
			CHECK(munmap(block, SIZE) == 0);
		else if (way == 1)
			free(block);
		else
			CHECK(realloc(block, 64 * SIZE));
		CHECK(unmapped_bytes >= SIZE);
		unsigned char *successor = memset(malloc(SIZE), 1, SIZE);
		expect_round_trip(SIZE);
		expect_all(successor, SIZE, 1);
	}
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(each_fault_goes_to_whom_it_belongs), CASE(the_programs_own_fault_still_ends_it),
			CASE(a_write_barrier_works), CASE(a_worker_that_blocks_every_signal_survives),
			CASE(a_threads_heap_is_trimmed), CASE(a_later_call_trims_the_heap), CASE(trimming_leaves_live_regions_alone),
			CASE(a_hole_is_mapped_over), CASE(the_break_moves_down),
			CASE(a_plugin_is_unloaded), CASE(a_child_leaves_its_parents_pages_alone),
			CASE(kept_pages_go_with_their_region), CASE(a_file_system_without_room_is_refused),
			CASE(ucx_still_sees_every_unmapping));
}
