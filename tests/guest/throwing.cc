/* A signal handler that throws out of ibv_poll_cq, as it can on a card. */
#include <infiniband/verbs.h>
#include <signal.h>
#include <unistd.h>

struct Interrupted {};

/* It has nothing to clean up, so an exception passes it wherever the signal lands. */
__attribute__((noipa)) static void poll_for_ever(ibv_cq *cq)
{
	ibv_wc completion;
	for (ualarm(300, 0);;)
		ibv_poll_cq(cq, 1, &completion);
}

int main()
{
	ibv_cq *cq = ibv_create_cq(ibv_open_device(ibv_get_device_list(nullptr)[0]), 1, nullptr, nullptr, 0);
	struct sigaction action = {};
	action.sa_handler = [](int) { throw Interrupted(); };
	action.sa_flags = SA_NODEFER;
	sigaction(SIGALRM, &action, nullptr);
	for (int round = 0; round < 1000; round++) {
		try {
			poll_for_ever(cq);
		} catch (Interrupted &) {
		}
	}
	return ibv_destroy_cq(cq);
}
