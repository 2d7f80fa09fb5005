/* Joins two copies of the suite on different hosts by one TCP connection for each test. */
#define FIXTURE
#include "runner.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>

static struct sockaddr_in address = {.sin_family = AF_INET};
static int listener = -1;

bool is_remote(void) { return address.sin_port != 0; }
bool is_remote_responder(void) { return listener >= 0; }

bool set_remote(const char *place, bool listens)
{
    char host[INET_ADDRSTRLEN];
    uint16_t port;
    if (sscanf(place, "%15[0-9.]:%hu", host, &port) != 2 || inet_pton(AF_INET, host, &address.sin_addr) != 1)
        return false;
    address.sin_port = htons(port);
    if (!listens)
        return true;
    listener = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return bind(listener, (void *)&address, sizeof address) == 0 && listen(listener, 1) == 0;
}

static int call(void)
{
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(connection, (void *)&address, sizeof address) == 0)
        return connection;
    close(connection);
    usleep(20000);
    return -1;
}

int meet_remote(void)
{
    int connection;
    AWAIT((connection = is_remote_responder() ? accept(listener, NULL, NULL) : call()) >= 0);
    REQUIRE_EQ(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), 0);
    return connection;
}
