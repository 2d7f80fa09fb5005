/* What a pair of connected processes costs: allocations, system calls, idle time, leftovers. */
#include "endpoint.h"

#include <sched.h>
#include <stdatomic.h>
#include <time.h>

static atomic_long allocations;

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

void *malloc(size_t size)
{
	allocations++;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	allocations++;
	return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
	allocations++;
	return __libc_realloc(old, size);
}

int posix_memalign(void **result, size_t alignment, size_t size)
{
	allocations++;
	return (*result = __libc_memalign(alignment, size)) ? 0 : ENOMEM;
}

static struct endpoint self;
static pid_t child;
static int to_peer;

static void take_own_cpu(void)
{
	cpu_set_t allowed, own;
	CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
	int chosen = 0;
	for (int cpu = 0, rank = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &allowed) && rank++ <= !child)
			chosen = cpu;
	CPU_ZERO(&own);
	CPU_SET(chosen, &own);
	CHECK(sched_setaffinity(0, sizeof own, &own) == 0);
}

static void ping_pong(int rounds)
{
	for (int turn = 0; turn < 2 * rounds; turn++) {
		if (turn % 2 == !child) {
			CHECK(post(&self, IBV_WR_SEND, 8) == 0);
			expect_success(self.send_cq);
		} else {
			expect_success(self.recv_cq);
			post_receive(&self, 8);
		}
	}
}

static void start(void)
{
	to_peer = fork_peer(&child);
	self = connect_over(to_peer, open_first_device());
	take_own_cpu();
	for (int i = 0; i < QUEUE_DEPTH; i++)
		post_receive(&self, 8);
	meet(to_peer);
	ping_pong(100);
}

static void finish(void)
{
	meet(to_peer);
	if (child)
		expect_clean_exit(child);
}

static void small_messages_allocate_nothing(void)
{
	start();
	/* Both ends have been idle once, so the progress threads have all that they need. */
	usleep(100000);
	long before = allocations;
	CHECK(before > 0);
	ping_pong(5000);
	CHECK(allocations == before);
	finish();
}

/* For a tracer: one getppid stands before each batch of 400 messages. */
static void mark_batches(void)
{
	start();
	for (int batch = 0; batch < 50; batch++) {
		if (child)
			getppid();
		ping_pong(200);
	}
	finish();
}

static double seconds(clockid_t clock)
{
	struct timespec now;
	CHECK(clock_gettime(clock, &now) == 0);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static void idling_takes_under_a_hundredth_of_a_core(void)
{
	start();
	double used = seconds(CLOCK_PROCESS_CPUTIME_ID), began = seconds(CLOCK_MONOTONIC);
	sleep(2);
	CHECK(seconds(CLOCK_PROCESS_CPUTIME_ID) - used < (seconds(CLOCK_MONOTONIC) - began) / 100);
	ping_pong(1);
	finish();
}

static void talk_until_killed(void)
{
	closefrom(3);
	start();
	puts("talking");
	fflush(stdout);
	for (;;)
		ping_pong(1);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(small_messages_allocate_nothing), CASE(mark_batches),
			CASE(idling_takes_under_a_hundredth_of_a_core), CASE(talk_until_killed));
}
