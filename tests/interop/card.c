/* A stand-in for an adapter, on a plain UDP socket: no UDP checksum, an IP identification that runs on,
 * no window, and nothing but what annex A17 has. The device under test is in a child process. */
#include "../guest/endpoint.h"

#include <arpa/inet.h>
#include <poll.h>
#include <string.h>

enum { OUR_QP = 0x118, BTH = 12, RETH = 16, ICRC = 4, LONGEST = 1024 };
enum { WRITE_ONLY = 0x0a, ACKNOWLEDGE = 0x11, CNP = 0x81, SEQUENCE_NAK = 0x60, ECT = 2, CE = 3 };

static struct {
	int udp, to_device;
	pid_t device;
	struct sockaddr_in ours, theirs;
	struct address peer;
	uint16_t next_id;
} card;

struct packet {
	uint8_t bytes[BTH + RETH + LONGEST + ICRC];
	size_t length;
};

static uint32_t crc32(uint32_t crc, const uint8_t *bytes, size_t length)
{
	static uint32_t table[256];
	for (uint32_t byte = 0; !table[255] && byte < 256; byte++) {
		uint32_t entry = byte;
		for (int bit = 0; bit < 8; bit++)
			entry = entry & 1 ? entry >> 1 ^ 0xedb88320 : entry >> 1;
		table[byte] = entry;
	}
	for (size_t i = 0; i < length; i++)
		crc = crc >> 8 ^ table[(crc ^ bytes[i]) & 0xff];
	return crc;
}

static void put(uint8_t *at, uint64_t value, int bytes)
{
	for (; bytes--; value >>= 8)
		at[bytes] = value;
}

/* A17.3.3: what routers may change counts as ones, and so does the LRH that is not there. */
static uint32_t icrc(const struct packet *packet, struct sockaddr_in from, struct sockaddr_in to, uint16_t id)
{
	uint8_t masked[8 + 20 + 8 + BTH], *ip = masked + 8, *udp = ip + 20;
	memset(masked, 0xff, sizeof masked);
	ip[0] = 0x45, ip[9] = IPPROTO_UDP;
	put(ip + 2, 28 + packet->length, 2);
	put(ip + 4, (uint32_t)id << 16 | 0x4000, 4);
	put(ip + 12, (uint64_t)ntohl(from.sin_addr.s_addr) << 32 | ntohl(to.sin_addr.s_addr), 8);
	put(udp, (uint32_t)ntohs(from.sin_port) << 16 | ntohs(to.sin_port), 4);
	put(udp + 4, 8 + packet->length, 2);
	memcpy(udp + 8, packet->bytes, BTH);
	udp[8 + 4] = 0xff;
	return htole32(~crc32(crc32(~0u, masked, sizeof masked), packet->bytes + BTH, packet->length - BTH - ICRC));
}

static struct packet sealed(struct packet packet)
{
	memcpy(packet.bytes + packet.length - ICRC, &(uint32_t){ icrc(&packet, card.ours, card.theirs, card.next_id++) }, ICRC);
	return packet;
}

static struct packet with_bth(uint8_t opcode, uint32_t psn, size_t rest)
{
	struct packet packet = { { opcode, 0, 0xff, 0xff }, BTH + rest + ICRC };
	put(packet.bytes + 5, card.peer.qp_num, 3);
	put(packet.bytes + 9, psn, 3);
	return packet;
}

static struct packet write_of(uint32_t psn, uint32_t length)
{
	struct packet packet = with_bth(WRITE_ONLY, psn, RETH + length);
	put(packet.bytes + BTH, card.peer.buffer, 8);
	put(packet.bytes + BTH + 8, (uint64_t)card.peer.rkey << 32 | length, 8);
	return sealed(packet);
}

static void transmit(struct packet packet)
{
	CHECK(sendto(card.udp, packet.bytes, packet.length, 0, (void *)&card.theirs, sizeof card.theirs) > 0);
}

static void mark(int ecn)
{
	CHECK(setsockopt(card.udp, IPPROTO_IP, IP_TOS, &ecn, sizeof ecn) == 0);
}

/* Reads up to the next packet with `opcode`, and adds the CNPs on the way, which it checks, to `*cnps`. */
static struct packet await(uint8_t opcode, int *cnps)
{
	static const uint8_t cnp[BTH + 16] = { CNP, 0, 0xff, 0xff, 0x40, 0, OUR_QP >> 8, OUR_QP & 0xff };
	for (;;) {
		struct packet packet;
		struct sockaddr_in from;
		CHECK(poll(&(struct pollfd){ card.udp, POLLIN, 0 }, 1, 20000) == 1);
		packet.length = recvfrom(card.udp, packet.bytes, sizeof packet.bytes, 0, (void *)&from, &(socklen_t){ sizeof from });
		if (packet.bytes[0] == CNP) {
			CHECK(packet.length == sizeof cnp + ICRC && memcmp(packet.bytes, cnp, sizeof cnp) == 0);
			bool is_sealed = false;
			for (uint16_t id = 0; id < 64; id++)
				is_sealed |= !memcmp(packet.bytes + sizeof cnp, &(uint32_t){ icrc(&packet, from, card.ours, id) }, ICRC);
			CHECK(is_sealed);
			++*cnps;
		}
		if (packet.bytes[0] == opcode)
			return packet;
	}
}

/* The next ACK or NAK must be this one. Returns how many CNPs came before it. */
static int expect_answer(uint8_t syndrome, uint32_t psn)
{
	int cnps = 0;
	uint8_t *answer = (struct packet[]){ await(ACKNOWLEDGE, &cnps) }->bytes;
	CHECK((answer[BTH] & 0xe0) == syndrome && (uint32_t)(answer[9] << 16 | answer[10] << 8 | answer[11]) == psn);
	return cnps;
}

static void plug_in(void)
{
	card.ours = card.theirs = (struct sockaddr_in){ AF_INET, htons(atoi(getenv("NICLESS_UDP_PORT"))), { 0 }, { 0 } };
	card.theirs.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	card.ours.sin_addr.s_addr = htonl(INADDR_LOOPBACK + 1);
	card.next_id = 0xfff0;
	card.to_device = fork_peer(&card.device);
	if (!card.device) {
		struct endpoint self = make_endpoint(open_first_device());
		struct address address = { .qp_num = OUR_QP };
		CHECK(inet_pton(AF_INET6, "::ffff:127.0.0.2", &address.gid) == 1);
		connect_to(&self, address);
		address = address_of(&self);
		CHECK(write(card.to_device, &address, sizeof address) == sizeof address);
		CHECK(TEMP_FAILURE_RETRY(read(card.to_device, &address, 1)) == 0);
		destroy_endpoint(&self);
		exit(0);
	}
	CHECK(read(card.to_device, &card.peer, sizeof card.peer) == sizeof card.peer);
	card.udp = socket(AF_INET, SOCK_DGRAM, 0);
	CHECK(setsockopt(card.udp, SOL_SOCKET, SO_REUSEPORT, &(int){ 1 }, sizeof(int)) == 0);
	CHECK(setsockopt(card.udp, SOL_SOCKET, SO_NO_CHECK, &(int){ 1 }, sizeof(int)) == 0);
	CHECK(bind(card.udp, (void *)&card.ours, sizeof card.ours) == 0);
}

static void unplug(void)
{
	close(card.to_device);
	expect_clean_exit(card.device);
}

static void a_switchs_mark_draws_a_cnp_and_ours_is_taken(void)
{
	plug_in();
	struct packet cnp = with_bth(CNP, 0, 16);
	cnp.bytes[4] = 0x40;
	for (uint32_t psn = 0; psn < 6; psn++) {
		usleep(1000);
		mark(psn % 2 ? CE : ECT);
		transmit(sealed(cnp));
		transmit(write_of(psn, 8));
		CHECK(expect_answer(0, psn) == (int)psn % 2);
	}
	unplug();
}

/* The first packet is lost, and the device's socket overflows while it is stopped. */
static void an_overrun_draws_a_cnp_and_a_second_nak(void)
{
	plug_in();
	CHECK(kill(card.device, SIGSTOP) == 0 && waitpid(card.device, NULL, WUNTRACED) == card.device);
	for (uint32_t psn = 1; psn < 8000; psn++)
		transmit(write_of(psn, LONGEST));
	CHECK(kill(card.device, SIGCONT) == 0);
	CHECK(expect_answer(SEQUENCE_NAK, 0) + expect_answer(SEQUENCE_NAK, 0) > 0);
	unplug();
}

static void a_packet_that_is_lost_twice_draws_two_naks(void)
{
	plug_in();
	for (int pass = 0; pass < 3; pass++) {
		transmit(write_of(1, 8));
		expect_answer(SEQUENCE_NAK, 0);
	}
	transmit(write_of(0, 8));
	expect_answer(0, 0);
	unplug();
}

/* Each damaged packet has the ICRC of another identification, as one in 65,536 has by chance. One that
 * passed would draw a NAK. */
static void damage_that_mimics_an_identification_is_dropped(void)
{
	plug_in();
	for (uint32_t psn = 0; psn < 100; psn++) {
		transmit(write_of(psn, 8));
		expect_answer(0, psn);
		struct packet plainly_damaged = write_of(psn + 2, 8);
		plainly_damaged.bytes[BTH + RETH] ^= 1;
		transmit(plainly_damaged);
		uint16_t id = card.next_id;
		card.next_id += 60000 - 400 * psn;
		transmit(write_of(psn + 2, 8));
		card.next_id = id;
	}
	unplug();
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(a_switchs_mark_draws_a_cnp_and_ours_is_taken), CASE(an_overrun_draws_a_cnp_and_a_second_nak),
			CASE(a_packet_that_is_lost_twice_draws_two_naks), CASE(damage_that_mimics_an_identification_is_dropped));
}
