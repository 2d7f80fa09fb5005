/* The device of the interface "cable", which has the address 10.47.91.1, as that interface is changed. */
#include "../guest/endpoint.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

static struct ibv_context *context;

#define RUN(command) CHECK(system(command) == 0)

static bool is_iwarp(void)
{
	return context->device->transport_type == IBV_TRANSPORT_IWARP;
}

static bool has_event(int within_ms)
{
	return poll(&(struct pollfd){ context->async_fd, POLLIN, 0 }, 1, within_ms) == 1;
}

static enum ibv_event_type next_event(void)
{
	struct ibv_async_event event;
	CHECK(has_event(30000) && ibv_get_async_event(context, &event) == 0);
	CHECK(event.event_type == IBV_EVENT_DEVICE_FATAL || event.element.port_num == 1);
	ibv_ack_async_event(&event);
	return event.event_type;
}

/* IPv6 addresses come and go with the carrier. */
static enum ibv_event_type next_port_event(void)
{
	enum ibv_event_type event;
	while ((event = next_event()) == IBV_EVENT_GID_CHANGE)
		CHECK(!is_iwarp());
	return event;
}

static struct ibv_port_attr port(void)
{
	struct ibv_port_attr attributes;
	CHECK(ibv_query_port(context, 1, &attributes) == 0);
	return attributes;
}

static union ibv_gid gid_of(const char *address)
{
	union ibv_gid gid = { .raw = { [10] = 0xff, 0xff } };
	CHECK(inet_pton(AF_INET, address, gid.raw + 12) == 1);
	return gid;
}

static int index_of(const char *address)
{
	union ibv_gid wanted = gid_of(address), gid;
	for (int i = 0; i < port().gid_tbl_len; i++)
		if (ibv_query_gid(context, 1, i, &gid) == 0 && !memcmp(&gid, &wanted, sizeof gid))
			return i;
	return -1;
}

static bool sysfs_has(const char *name, int index, const char *expected)
{
	char path[400], format[200], text[100] = "";
	sprintf(format, "/sys/class/infiniband/%s/ports/1/%s", context->device->name, name);
	sprintf(path, format, index);
	int file = open(path, O_RDONLY);
	CHECK(file >= 0 && read(file, text, sizeof text - 1) > 0 && close(file) == 0);
	return strstr(text, expected);
}

static struct rdma_cm_id *expect_cm(struct rdma_event_channel *channel, enum rdma_cm_event_type kind)
{
	struct rdma_cm_event *event;
	CHECK(rdma_get_cm_event(channel, &event) == 0 && event->event == kind);
	struct rdma_cm_id *id = event->id;
	CHECK(rdma_ack_cm_event(event) == 0);
	return id;
}

static struct rdma_cm_id *new_id(void)
{
	struct rdma_cm_id *id;
	CHECK(rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP) == 0);
	return id;
}

static struct rdma_cm_id *listen_at(const char *address)
{
	struct rdma_cm_id *id = new_id();
	struct sockaddr_in at = { .sin_family = AF_INET, .sin_addr = { inet_addr(address) } };
	CHECK(rdma_bind_addr(id, (void *)&at) == 0 && rdma_listen(id, 1) == 0);
	return id;
}

static struct rdma_cm_id *connect_within(struct rdma_cm_id *listener, const char *address)
{
	struct rdma_cm_id *client = new_id();
	struct sockaddr_in to = { AF_INET, rdma_get_src_port(listener), { inet_addr(address) }, { 0 } };
	struct ibv_qp_init_attr qp = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } }, other = qp;
	CHECK(rdma_resolve_addr(client, NULL, (void *)&to, 2000) == 0);
	expect_cm(client->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(rdma_resolve_route(client, 2000) == 0);
	expect_cm(client->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	CHECK(rdma_create_qp(client, NULL, &qp) == 0 && rdma_connect(client, NULL) == 0);
	struct rdma_cm_id *server = expect_cm(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(rdma_create_qp(server, NULL, &other) == 0 && rdma_accept(server, NULL) == 0);
	return expect_cm(client->channel, RDMA_CM_EVENT_ESTABLISHED);
}

static void the_port_follows_the_link(void)
{
	RUN("ip link set cable down");
	context = open_first_device();
	CHECK(port().state == IBV_PORT_DOWN && sysfs_has("state", 0, "DOWN"));
	RUN("ip link set cable up");
	CHECK(next_port_event() == IBV_EVENT_PORT_ACTIVE && port().state == IBV_PORT_ACTIVE && sysfs_has("state", 0, "ACTIVE"));
	connect_within(listen_at("10.47.91.1"), "10.47.91.1");
	RUN("printf 'link set cable down\\nlink set cable up\\n' | ip -batch -");
	CHECK(next_port_event() == IBV_EVENT_PORT_ERR && next_port_event() == IBV_EVENT_PORT_ACTIVE);
}

/* Under a fault that has taken the port down for good. */
static void a_carrier_does_not_end_a_fault(void)
{
	context = open_first_device();
	while (port().state != IBV_PORT_DOWN)
		usleep(1000);
	RUN("ip link set cable down; ip link set cable up");
	CHECK(port().state == IBV_PORT_DOWN);
	while (has_event(100))
		CHECK(next_event() != IBV_EVENT_PORT_ACTIVE);
}

static void the_device_outlives_a_new_name_and_mtu(void)
{
	context = open_first_device();
	CHECK(port().active_mtu == IBV_MTU_1024);
	RUN("ip link set cable down; ip link set cable name wire; ip link set wire mtu 9000 up");
	CHECK(next_port_event() == IBV_EVENT_PORT_ERR && next_port_event() == IBV_EVENT_PORT_ACTIVE);
	CHECK(port().active_mtu == IBV_MTU_4096 && sysfs_has("gid_attrs/ndevs/%d", 0, "wire"));
	connect_within(listen_at("10.47.91.1"), "10.47.91.1");
}

static void new_addresses_can_be_used(void)
{
	RUN("ip address flush dev cable");
	context = open_first_device();
	struct rdma_cm_id *wildcard = listen_at("0.0.0.0");
	RUN("ip address add 198.51.100.7/24 dev cable");
	CHECK(index_of("198.51.100.7") == 0);
	CHECK(is_iwarp() ? !has_event(0) : next_event() == IBV_EVENT_GID_CHANGE);
	connect_within(wildcard, "198.51.100.7");
	connect_within(listen_at("198.51.100.7"), "198.51.100.7");
}

static void gids_keep_their_indices(void)
{
	context = open_first_device();
	RUN("ip address add 198.51.100.7/24 dev cable");
	int index = index_of("198.51.100.7");
	RUN("ip address del 10.47.91.1/24 dev cable");
	CHECK(index > 0 && index_of("198.51.100.7") == index && index_of("10.47.91.1") < 0);
	CHECK(sysfs_has("gids/%d", index, "ffff:c633:6407") && sysfs_has("gids/%d", 0, "0000:0000:0000:0000:0000:0000:0000:0000"));
	struct ibv_gid_entry entries[8];
	CHECK(ibv_query_gid_ex(context, 1, 0, entries, 0) == ENODATA);
	CHECK(ibv_query_gid_table(context, entries, 8, 0) > 0 && entries[0].gid_index == 1);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_ah_attr to = { .is_global = 1, .port_num = 1, .grh.dgid = gid_of("198.51.100.7") };
	CHECK(!ibv_create_ah(pd, &to));
	to.grh.sgid_index = index;
	CHECK(ibv_create_ah(pd, &to));
	RUN("ip address add 203.0.113.1/24 dev cable");
	CHECK(index_of("203.0.113.1") == 0);
	expect_working(context);
}

/* The device is stopped meanwhile, so its socket overflows. */
static void a_storm_of_changes_ends_in_the_right_state(void)
{
	context = open_first_device();
	RUN("kill -STOP $PPID; { for i in $(seq 2000); do echo address add 192.0.2.9/32 dev cable; "
	    "echo address del 192.0.2.9/32 dev cable; done; echo address add 192.0.2.8/32 dev cable; } | ip -batch -; "
	    "kill -CONT $PPID");
	CHECK(index_of("192.0.2.9") < 0 && index_of("192.0.2.8") > 0 && index_of("10.47.91.1") == 0);
}

static void a_gid_without_a_route_is_refused(void)
{
	context = open_first_device();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_ah_attr to = { .is_global = 1, .port_num = 1, .grh.dgid = gid_of("198.51.100.1") };
	CHECK_NULL(ibv_create_ah(pd, &to), ENETUNREACH);
	RUN("ip route add 198.51.100.0/24 via 10.47.91.2");
	CHECK(ibv_create_ah(pd, &to));
}

static void removal_ends_everything(void)
{
	context = open_first_device();
	struct rdma_cm_id *wildcard = listen_at("0.0.0.0"), *bound = listen_at("10.47.91.1");
	struct rdma_cm_id *client = connect_within(bound, "10.47.91.1"), *idle = listen_at("10.47.91.1");
	struct ibv_recv_wr receive = { 0 }, *bad;
	CHECK(ibv_post_recv(client->qp, &receive, &bad) == 0);
	RUN("ip link del cable");
	CHECK(next_port_event() == IBV_EVENT_PORT_ERR && next_port_event() == IBV_EVENT_DEVICE_FATAL);
	expect_cm(client->channel, RDMA_CM_EVENT_DEVICE_REMOVAL);
	expect_cm(idle->channel, RDMA_CM_EVENT_DEVICE_REMOVAL);
	CHECK(poll(&(struct pollfd){ wildcard->channel->fd, POLLIN, 0 }, 1, 0) == 0);
	CHECK(next_completion(client->recv_cq).status == IBV_WC_WR_FLUSH_ERR);
	struct ibv_port_attr attributes;
	CHECK(ibv_query_port(context, 1, &attributes) == EIO);
	CHECK_NULL(ibv_alloc_pd(context), EIO);
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && !devices[0]);
	rdma_destroy_qp(client);
	CHECK(rdma_destroy_id(client) == 0 && rdma_destroy_id(idle) == 0 && ibv_close_device(context) == 0);
}

static void make_a_queue_pair(void)
{
	make_endpoint(open_first_device());
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(the_port_follows_the_link), CASE(a_carrier_does_not_end_a_fault),
			CASE(the_device_outlives_a_new_name_and_mtu), CASE(new_addresses_can_be_used),
			CASE(gids_keep_their_indices), CASE(a_storm_of_changes_ends_in_the_right_state),
			CASE(a_gid_without_a_route_is_refused), CASE(removal_ends_everything), CASE(make_a_queue_pair));
}
