/* Devices, addresses, ports and options. */
#include "suite.h"

#include <netdb.h>
#include <rdma/rsocket.h>

TEST(ids_share_a_listed_context_and_a_domain)
{
	int count = 0, matches = 0;
	struct ibv_context **list = rdma_get_devices(&count);
	struct rdma_cm_id *first = bound(own_ipv4, RDMA_PS_TCP), *second = bound(own_ipv4, RDMA_PS_TCP);
	CHECK(list && count > 0 && !list[count]);
	while (count--)
		matches += list[count] == first->verbs;
	rdma_free_devices(list);
	EQUAL(matches, 1);
	CHECK(first->verbs == second->verbs && first->pd == second->pd && first->pd->context == first->verbs);
	CHECK(first->port_num == 1 && first->ps == RDMA_PS_TCP && first->qp_type == IBV_QPT_RC);
	CHECK(rdma_get_src_port(first) && rdma_get_src_port(first) != rdma_get_src_port(second));
}

static void expect_mirrored(struct pair *pair, const char *address)
{
	struct rdma_cm_id *client = pair->client, *server = pair->server;
	union ip target = ip_address(address, rdma_get_src_port(pair->listener));
	CHECK(same_address(rdma_get_peer_addr(client), &target.any));
	CHECK(same_address(rdma_get_local_addr(server), &target.any));
	CHECK(same_address(rdma_get_local_addr(client), rdma_get_peer_addr(server)));
	CHECK(rdma_get_src_port(client) && rdma_get_src_port(client) == rdma_get_dst_port(server));
	CHECK(server->verbs == client->verbs && server->port_num == 1 && client->port_num == 1);
	converse(client->qp, server->qp);
	if (is_iwarp())
		return;
	struct rdma_ib_addr *ours = &client->route.addr.addr.ibaddr, *theirs = &server->route.addr.addr.ibaddr;
	CHECK(ours->sgid.global.interface_id && !memcmp(&ours->sgid, &theirs->dgid, 16) && !memcmp(&ours->dgid, &theirs->sgid, 16));
	CHECK(client->route.num_paths == 1 && server->route.num_paths == 1);
	CHECK(!memcmp(&client->route.path_rec->dgid, &ours->dgid, 16));
	CHECK(client->route.path_rec->mtu >= IBV_MTU_256 && client->route.path_rec->mtu == server->route.path_rec->mtu);
}

TEST(both_ends_see_the_same_ipv4_route)
{
	struct pair pair = connected_pair(own_ipv4, own_ipv4);
	expect_mirrored(&pair, own_ipv4);
}

TEST(both_ends_see_the_same_ipv6_route)
{
	struct pair pair = connected_pair(own_ipv6, own_ipv6);
	expect_mirrored(&pair, own_ipv6);
}

TEST(a_wildcard_listener_has_no_device_but_its_requests_do)
{
	struct pair v4 = connected_pair("0.0.0.0", own_ipv4), v6 = connected_pair("::", own_ipv6);
	CHECK(!v4.listener->verbs && !v6.listener->verbs);
	expect_mirrored(&v4, own_ipv4);
	expect_mirrored(&v6, own_ipv6);
}

TEST(listening_unbound_takes_any_port)
{
	struct pair pair = { .listener = new_id(new_channel(), RDMA_PS_TCP) };
	CHECK(rdma_listen(pair.listener, 1) == 0);
	add_qp(pair.client = routed(own_ipv4, rdma_get_src_port(pair.listener), RDMA_PS_TCP));
	request(&pair, NULL);
	grant(&pair, NULL);
}

TEST(a_client_connects_from_the_port_it_bound)
{
	struct pair pair = { .listener = listening(own_ipv4, RDMA_PS_TCP), .client = bound(own_ipv4, RDMA_PS_TCP) };
	uint16_t port = rdma_get_src_port(pair.client);
	resolve(pair.client, ip_address(own_ipv4, rdma_get_src_port(pair.listener)));
	add_qp(pair.client);
	request(&pair, NULL);
	EQUAL(rdma_get_dst_port(pair.server), port);
}

TEST(a_port_is_in_use_until_its_id_goes)
{
	struct rdma_cm_id *owner = listening(own_ipv4, RDMA_PS_TCP), *rival = new_id(owner->channel, RDMA_PS_TCP);
	union ip same = ip_address(own_ipv4, rdma_get_src_port(owner)), wildcard = ip_address("0.0.0.0", same.v4.sin_port);
	CHECK_MINUS_ONE(rdma_bind_addr(rival, &same.any), EADDRINUSE);
	CHECK_MINUS_ONE(rdma_bind_addr(rival, &wildcard.any), EADDRNOTAVAIL);
	pid_t child = fork();
	if (!child) {
		CHECK_MINUS_ONE(rdma_bind_addr(new_id(new_channel(), RDMA_PS_TCP), &same.any), EADDRINUSE);
		end_forked_child();
	}
	expect_clean_exit(child);
	CHECK(rdma_destroy_id(owner) == 0);
	CHECK(rdma_bind_addr(rival, &same.any) == 0 && rdma_listen(rival, 1) == 0);
}

TEST(a_foreign_address_cannot_be_bound)
{
	union ip foreign = ip_address("203.0.113.77", 0);
	CHECK(rdma_bind_addr(new_id(new_channel(), RDMA_PS_TCP), &foreign.any) == -1);
	CHECK(errno == ENODEV || errno == EADDRNOTAVAIL);
}

TEST(calls_out_of_order_are_invalid)
{
	struct rdma_cm_id *idle = new_id(new_channel(), RDMA_PS_TCP), *listener = listening(own_ipv4, RDMA_PS_TCP);
	union ip local = ip_address(own_ipv4, 0);
	CHECK_MINUS_ONE(rdma_resolve_route(listener, 100), EINVAL);
	CHECK_MINUS_ONE(rdma_resolve_addr(idle, NULL, NULL, 100), EINVAL);
	CHECK_MINUS_ONE(rdma_reject(idle, NULL, 0), EINVAL);
	CHECK_MINUS_ONE(rdma_establish(idle), EINVAL);
	CHECK_MINUS_ONE(rdma_connect(listener, NULL), EINVAL);
	CHECK_MINUS_ONE(rdma_bind_addr(listener, &local.any), EINVAL);
	CHECK_MINUS_ONE(rdma_get_request(listener, &idle), EINVAL);
	CHECK_MINUS_ONE(rdma_ack_cm_event(NULL), EINVAL);
}

TEST(options_check_their_size_and_moment)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	int on = 1;
	uint8_t byte = 0x20;
	CHECK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &byte, sizeof byte) == 0);
	CHECK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, sizeof on) == 0);
	CHECK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof on) == 0);
	CHECK_MINUS_ONE(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &on, sizeof on), EINVAL);
	CHECK_MINUS_ONE(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &byte, sizeof byte), EINVAL);
	CHECK_MINUS_ONE(rdma_set_option(id, RDMA_OPTION_ID, 99, &on, sizeof on), ENOSYS);
	CHECK(rdma_listen(id, 1) == 0);
	CHECK_MINUS_ONE(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof on), EINVAL);
}

TEST(getaddrinfo_fills_in_what_the_hints_leave_out)
{
	struct rdma_addrinfo *found, *again;
	union ip v4 = ip_address(own_ipv4, htons(4000)), v6 = ip_address(own_ipv6, htons(4000));
	union ip wildcard = ip_address("0.0.0.0", htons(4000));
	CHECK(rdma_getaddrinfo(own_ipv4, "4000", NULL, &found) == 0);
	CHECK(found->ai_family == AF_INET && found->ai_port_space == RDMA_PS_TCP && found->ai_qp_type == IBV_QPT_RC);
	CHECK(found->ai_dst_len == sizeof v4.v4 && same_address(found->ai_dst_addr, &v4.any) && !found->ai_next);
	CHECK(rdma_getaddrinfo(NULL, NULL, found, &again) == 0);
	rdma_freeaddrinfo(found);
	CHECK(same_address(again->ai_dst_addr, &v4.any));
	rdma_freeaddrinfo(again);

	CHECK(rdma_getaddrinfo(own_ipv6, "4000", &(struct rdma_addrinfo){ .ai_port_space = RDMA_PS_UDP }, &found) == 0);
	CHECK(found->ai_qp_type == IBV_QPT_UD && found->ai_dst_len == sizeof v6.v6 && same_address(found->ai_dst_addr, &v6.any));
	rdma_freeaddrinfo(found);
	struct rdma_addrinfo passive = { .ai_flags = RAI_PASSIVE | RAI_FAMILY, .ai_family = AF_INET };
	CHECK(rdma_getaddrinfo(NULL, "4000", &passive, &found) == 0);
	CHECK(found->ai_flags & RAI_PASSIVE && !found->ai_dst_addr && same_address(found->ai_src_addr, &wildcard.any));
	rdma_freeaddrinfo(found);
	EQUAL(rdma_getaddrinfo("no number", "1", &(struct rdma_addrinfo){ .ai_flags = RAI_NUMERICHOST }, &found), EAI_NONAME);
	CHECK_MINUS_ONE(rdma_getaddrinfo(NULL, NULL, NULL, &found), EINVAL);
}

TEST(getaddrinfo_keeps_to_the_hinted_family)
{
	for (int round = 0; round < 8; round++) {
		bool is_ipv6 = round & 1;
		struct rdma_addrinfo *found, hints = { .ai_flags = (round & 2 ? RAI_PASSIVE : 0) | (round & 4 ? RAI_FAMILY : 0),
						       .ai_family = is_ipv6 ? AF_INET6 : AF_INET, .ai_port_space = RDMA_PS_TCP };
		CHECK(rdma_getaddrinfo(NULL, "4000", &hints, &found) == 0);
		EQUAL(found->ai_family, hints.ai_family);
		EQUAL((round & 2 ? found->ai_src_addr : found->ai_dst_addr)->sa_family, hints.ai_family);
		rdma_freeaddrinfo(found);
		CHECK(rdma_getaddrinfo(is_ipv6 ? own_ipv4 : own_ipv6, "4000", &hints, &found) != 0);
	}
}

TEST(rpoll_and_rselect_take_ordinary_descriptors)
{
	int ends[2];
	CHECK(pipe(ends) == 0);
	struct pollfd readable = { ends[0], POLLIN, 0 };
	EQUAL(rpoll(&readable, 1, 0), 0);
	EQUAL(write(ends[1], "", 1), 1);
	CHECK(rpoll(&readable, 1, -1) == 1 && readable.revents == POLLIN);
	fd_set set;
	FD_ZERO(&set);
	FD_SET(ends[0], &set);
	CHECK(rselect(ends[0] + 1, &set, NULL, NULL, NULL) == 1 && FD_ISSET(ends[0], &set));
}
