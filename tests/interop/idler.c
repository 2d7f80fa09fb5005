/* `idler listen|connect ADDRESS PORT`: makes one connection, leaves it idle, and prints its next event. */
#include "../guest/endpoint.h"

#include <rdma/rdma_cma.h>
#include <string.h>

int main(int argc, char **argv)
{
	CHECK(argc == 4);
	bool listens = !strcmp(argv[1], "listen");
	struct rdma_addrinfo hints = { .ai_flags = listens ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP }, *address;
	struct ibv_qp_init_attr wanted = { .cap = { 1, 1, 1, 1, 0 } };
	struct rdma_cm_id *id;
	struct rdma_cm_event *event;
	CHECK(rdma_getaddrinfo(argv[2], argv[3], &hints, &address) == 0 && rdma_create_ep(&id, address, NULL, &wanted) == 0);
	if (listens)
		CHECK(rdma_listen(id, 1) == 0 && rdma_get_request(id, &id) == 0 && rdma_accept(id, NULL) == 0);
	else
		CHECK(rdma_connect(id, NULL) == 0);
	puts("connected");
	fflush(stdout);
	CHECK(rdma_get_cm_event(id->channel, &event) == 0);
	puts(rdma_event_str(event->event));
}
