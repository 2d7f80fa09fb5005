/* A host that registers odd memory, or is watched by a memory checker. */
#include "endpoint.h"

#include <sys/mman.h>
#include <sys/resource.h>

static char *map(size_t length, int protection)
{
	char *start = mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	CHECK(start != MAP_FAILED);
	return start;
}

static void unusable_memory_is_efault(void)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_first_device());
	size_t page = getpagesize();
	char *holed = map(3 * page, PROT_READ | PROT_WRITE), *read_only = map(page, PROT_READ);
	char *forbidden = map(page, PROT_NONE);
	CHECK(munmap(holed + page, page) == 0);
	CHECK_NULL(ibv_reg_mr(pd, holed, 3 * page, 0), EFAULT);
	CHECK_NULL(ibv_reg_mr(pd, holed, page + 1, 0), EFAULT);
	CHECK_NULL(ibv_reg_mr(pd, NULL, page, 0), EFAULT);
	CHECK_NULL(ibv_reg_mr(pd, forbidden, page, 0), EFAULT);
	CHECK_NULL(ibv_reg_mr(pd, read_only, page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	CHECK(ibv_reg_mr(pd, read_only, page, IBV_ACCESS_REMOTE_READ));
	CHECK(ibv_reg_mr(pd, holed, page, ALL_ACCESS));
}

static void registration_leaves_pages_untouched(void)
{
	struct ibv_pd *pd = ibv_alloc_pd(open_first_device());
	const size_t length = 1 << 30;
	struct rusage before, after;
	getrusage(RUSAGE_SELF, &before);
	CHECK(ibv_reg_mr(pd, map(length, PROT_READ | PROT_WRITE), length, ALL_ACCESS));
	getrusage(RUSAGE_SELF, &after);
	CHECK(after.ru_minflt - before.ru_minflt < 200);
}

/* The receiver's buffer is fresh from malloc, so a checker must see every way that bytes land. */
static void two_processes_exchange_data(void)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	const uint32_t lengths[] = { 1, 5000, 1 << 20 };
	pid_t child;
	int socket = fork_peer(&child);
	struct ibv_context *context = open_first_device();
	for (unsigned round = 0; round < 9; round++) {
		enum ibv_wr_opcode opcode = opcodes[round / 3];
		uint32_t length = lengths[round % 3];
		struct endpoint self = connect_over(socket, context);
		if (!child == (opcode == IBV_WR_RDMA_READ))
			fill(&self, length, round);
		if (!child && opcode == IBV_WR_SEND)
			post_receive(&self, length);
		meet(socket);
		if (child) {
			CHECK(post(&self, opcode, length) == 0);
			expect_success(self.send_cq);
		} else if (opcode == IBV_WR_SEND) {
			expect_success(self.recv_cq);
		}
		meet(socket);
		expect_filled(&self, length, round);
		destroy_endpoint(&self);
	}
	CHECK(ibv_close_device(context) == 0);
	if (child)
		expect_clean_exit(child);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(unusable_memory_is_efault), CASE(registration_leaves_pages_untouched),
			CASE(two_processes_exchange_data));
}
