/* RDMA_PS_UDP: looking up a datagram queue pair, and multicast. */
#include "suite.h"

enum { HEADER = sizeof(struct ibv_grh), IN_LOOK_UP = 180, IN_ANSWER = 136, NO_LISTENER = 1, BY_PROGRAM = 2 };

static void need_datagrams(void)
{
	if (is_iwarp())
		skip("the device has no datagrams");
}

/* A group of this process's own, so that suites can run side by side. */
static union ip need_group(void)
{
	struct ibv_device_attr device;
	EQUAL(ibv_query_device(own_device(), &device), 0);
	if (!device.max_mcast_grp)
		skip("the device has no multicast");
	CHECK(device.max_mcast_qp_attach > 1 && device.max_total_mcast_qp_attach >= device.max_mcast_qp_attach);
	union ip group = ip_address("239.128.0.0", 0);
	group.v4.sin_addr.s_addr |= htonl(getpid());
	return group;
}

/* Posts a receive, and returns where its payload will land. */
static char *await_datagram(struct rdma_cm_id *id)
{
	char *room = calloc(1, HEADER + 8);
	CHECK(rdma_post_recv(id, NULL, room, HEADER + 8, rdma_reg_msgs(id, room, HEADER + 8)) == 0);
	return room + HEADER;
}

static void send_datagram(struct rdma_cm_id *id, struct rdma_ud_param *to, const char *word)
{
	char *copy = strdup(word);
	struct ibv_ah *ah = ibv_create_ah(id->pd, &to->ah_attr);
	CHECK(ah && to->qkey == RDMA_UDP_QKEY);
	CHECK(rdma_post_ud_send(id, NULL, copy, strlen(copy), rdma_reg_msgs(id, copy, strlen(copy)), 0, ah, to->qp_num) == 0);
	expect_success(id->send_cq);
}

static void expect_datagram(struct rdma_cm_id *id, const char *room, const char *word)
{
	expect_success(id->recv_cq);
	CHECK(!strcmp(room, word));
}

static struct pair prepare_look_up(void)
{
	need_datagrams();
	struct pair pair = { .listener = listening(own_ipv4, RDMA_PS_UDP) };
	add_qp(pair.client = routed(own_ipv4, rdma_get_src_port(pair.listener), RDMA_PS_UDP));
	return pair;
}

TEST(a_look_up_finds_the_servers_queue_pair)
{
	struct pair pair = prepare_look_up();
	CHECK(pair.client->qp->qp_type == IBV_QPT_UD && pair.client->qp->state == IBV_QPS_RTS);
	request(&pair, &(struct rdma_conn_param){ .private_data = "who", .private_data_len = 4 });
	EQUAL(pair.request.event.param.ud.private_data_len, IN_LOOK_UP);
	CHECK(!strcmp((char *)pair.request.data, "who"));
	add_qp(pair.server);
	char *room = await_datagram(pair.server);
	CHECK(rdma_accept(pair.server, &(struct rdma_conn_param){ .private_data = "me", .private_data_len = 3 }) == 0);
	struct cm_event answer = EXPECT(pair.client->channel, ESTABLISHED);
	EQUAL(answer.event.param.ud.private_data_len, IN_ANSWER);
	CHECK(!strcmp((char *)answer.data, "me") && answer.event.param.ud.qp_num == pair.server->qp->qp_num);
	send_datagram(pair.client, &answer.event.param.ud, "hello");
	expect_datagram(pair.server, room, "hello");
}

TEST(a_rejected_look_up_is_unreachable)
{
	struct pair pair = prepare_look_up();
	request(&pair, NULL);
	CHECK(rdma_reject(pair.server, "no", 3) == 0);
	struct cm_event copy = EXPECT(pair.client->channel, UNREACHABLE);
	EQUAL(copy.event.status, BY_PROGRAM);
	CHECK(!strcmp((char *)copy.data, "no"));
}

TEST(a_look_up_without_a_listener_is_unreachable)
{
	struct pair pair = prepare_look_up();
	CHECK(rdma_destroy_id(pair.listener) == 0 && rdma_connect(pair.client, NULL) == 0);
	EQUAL(EXPECT(pair.client->channel, UNREACHABLE).event.status, NO_LISTENER);
}

static struct rdma_cm_id *member_to_be(void)
{
	struct rdma_cm_id *id = bound(own_ipv4, RDMA_PS_UDP);
	add_qp(id);
	return id;
}

static struct rdma_ud_param joined(struct rdma_cm_id *id)
{
	struct rdma_ud_param group = EXPECT(id->channel, MULTICAST_JOIN).event.param.ud;
	CHECK(group.private_data == id && group.qp_num == 0xffffff && group.ah_attr.is_global);
	return group;
}

TEST(full_members_receive_until_they_leave)
{
	union ip address = need_group();
	struct rdma_cm_id *stays = member_to_be(), *leaves = member_to_be(), *sender = member_to_be();
	struct rdma_cm_join_mc_attr_ex send_only = {
		RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, &address.any
	};
	CHECK(rdma_join_multicast(stays, &address.any, stays) == 0 && rdma_join_multicast(leaves, &address.any, leaves) == 0);
	CHECK(rdma_join_multicast_ex(sender, &send_only, sender) == 0);
	joined(stays);
	joined(leaves);
	struct rdma_ud_param group = joined(sender);
	char *echo = await_datagram(sender), *first[] = { await_datagram(stays), await_datagram(leaves) };
	send_datagram(sender, &group, "one");
	expect_datagram(stays, first[0], "one");
	expect_datagram(leaves, first[1], "one");

	CHECK(rdma_leave_multicast(leaves, &address.any) == 0);
	CHECK_MINUS_ONE(rdma_leave_multicast(leaves, &address.any), EADDRNOTAVAIL);
	char *second[] = { await_datagram(stays), await_datagram(leaves) };
	send_datagram(sender, &group, "two");
	expect_datagram(stays, second[0], "two");
	CHECK(!*second[1] && !*echo);
}

TEST(a_queue_pair_is_attached_as_the_join_event_is_taken)
{
	union ip address = need_group();
	struct rdma_cm_id *in_time = bound(own_ipv4, RDMA_PS_UDP), *late = bound(own_ipv4, RDMA_PS_UDP);
	CHECK(rdma_join_multicast(in_time, &address.any, in_time) == 0 && rdma_join_multicast(late, &address.any, late) == 0);
	add_qp(in_time);
	struct rdma_ud_param group = joined(in_time);
	joined(late);
	add_qp(late);
	union ibv_gid *gid = &group.ah_attr.grh.dgid;
	EQUAL(ibv_detach_mcast(late->qp, gid, group.ah_attr.dlid), EINVAL);
	EQUAL(ibv_attach_mcast(late->qp, gid, group.ah_attr.dlid), 0);
	EQUAL(ibv_destroy_qp(late->qp), EBUSY);

	char *rooms[] = { await_datagram(in_time), await_datagram(late) };
	send_datagram(member_to_be(), &group, "all");
	expect_datagram(in_time, rooms[0], "all");
	expect_datagram(late, rooms[1], "all");
	CHECK(rdma_leave_multicast(late, &address.any) == 0);
	EQUAL(ibv_destroy_qp(late->qp), 0);
}

TEST(a_member_beside_other_queue_pairs_sees_the_hop_limit)
{
	union ip address = need_group();
	struct rdma_cm_id *member = bound(own_ipv4, RDMA_PS_UDP);
	external_qp(member);
	add_qp(member);
	CHECK(rdma_join_multicast(member, &address.any, member) == 0);
	struct rdma_ud_param group = joined(member);
	char *room = await_datagram(member);
	group.ah_attr.grh.hop_limit = 5;
	send_datagram(member_to_be(), &group, "hop");
	expect_datagram(member, room, "hop");
	/* RoCEv2 puts an IPv4 header in the last 20 bytes, whose ninth is the time to live. */
	struct ibv_port_attr port;
	EQUAL(ibv_query_port(member->verbs, 1, &port), 0);
	int hops = port.link_layer == IBV_LINK_LAYER_ETHERNET ? room[-20 + 8] : ((struct ibv_grh *)(room - HEADER))->hop_limit;
	CHECK(hops >= 1 && hops <= 5);
}

TEST(a_join_that_fails_late_names_its_context)
{
	union ip address = need_group();
	struct ibv_device_attr device;
	EQUAL(ibv_query_device(own_device(), &device), 0);
	for (int members = 0; members <= device.max_mcast_qp_attach; members++) {
		struct rdma_cm_id *id = member_to_be();
		CHECK(rdma_join_multicast(id, &address.any, id) == 0);
		unsigned kind = members < device.max_mcast_qp_attach ? ON(MULTICAST_JOIN) : ON(MULTICAST_ERROR);
		CHECK(EXPECT_ANY(id->channel, kind).event.param.ud.private_data == id);
	}
}
