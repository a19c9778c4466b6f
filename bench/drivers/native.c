/*
 * Usage: native CLIENTS REQUESTS CONNINFO SQL REDIS_PORT REPLY_LINES
 *
 * Drives Postgres and Redis alike, from a thread for each client, in the turns of turns.py.
 * The file REQUESTS has three NUL-terminated fields for each request. A client picks one at random.
 * It sends the first field to Redis, unless REPLY_LINES is 0, and reads so many lines. Then it
 * runs SQL, unless that is empty, with the other two fields as $1 (jsonb) and $2 (integer).
 */
#include <arpa/inet.h>
#include <err.h>
#include <libpq-fe.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MAX_REQUESTS = 100000, MAX_LATENCIES = 1000000, JSONB_OID = 3802, INT4_OID = 23 };

typedef struct {
    char *commands;
    char *parameters[2];
} Request;

typedef struct {
    pthread_t thread;
    unsigned seed;
    PGconn *postgres;
    int redis;
    int done;
    float latencies[MAX_LATENCIES];
} Client;

static Request requests[MAX_REQUESTS];
static int request_count;
static int reply_lines;
static double turn_end;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static char *read_field(FILE *file) {
    char *field = NULL;
    size_t size = 0;
    if (getdelim(&field, &size, '\0', file) < 0) {
        free(field);
        return NULL;
    }
    return field;
}

static void read_requests(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file)
        err(1, "%s", path);
    for (char *commands; (commands = read_field(file)); request_count++) {
        if (request_count == MAX_REQUESTS)
            errx(1, "%s has more than %d requests", path, MAX_REQUESTS);
        requests[request_count].commands = commands;
        requests[request_count].parameters[0] = read_field(file);
        requests[request_count].parameters[1] = read_field(file);
    }
    fclose(file);
}

static void check(PGconn *postgres, PGresult *result) {
    if (PQresultStatus(result) != PGRES_COMMAND_OK && PQresultStatus(result) != PGRES_TUPLES_OK)
        errx(1, "%s", PQerrorMessage(postgres));
    PQclear(result);
}

static PGconn *connect_to_postgres(const char *conninfo, const char *sql) {
    PGconn *postgres = PQconnectdb(conninfo);
    check(postgres, PQprepare(postgres, "request", sql, 2, (Oid[]){JSONB_OID, INT4_OID}));
    return postgres;
}

static int connect_to_redis(int port) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int redis = socket(AF_INET, SOCK_STREAM, 0);
    if (setsockopt(redis, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) != 0 ||
        connect(redis, (struct sockaddr *)&address, sizeof address) != 0)
        err(1, "connecting to Redis");
    return redis;
}

static void call_redis(int redis, const char *commands) {
    size_t length = strlen(commands);
    if (write(redis, commands, length) != (ssize_t)length)
        err(1, "writing to Redis");
    char reply[8192];
    char previous = '\n';
    for (int lines = 0; lines < reply_lines;) {
        ssize_t size = read(redis, reply, sizeof reply);
        if (size <= 0)
            errx(1, "Redis has gone");
        for (ssize_t i = 0; i < size; previous = reply[i++]) {
            if (previous == '\n' && reply[i] == '-')
                errx(1, "Redis answered %.*s", (int)(size - i), reply + i);
            lines += reply[i] == '\n';
        }
    }
}

static void *play(void *argument) {
    Client *client = argument;
    client->done = 0;
    for (double before = now(); before < turn_end && client->done < MAX_LATENCIES;) {
        const Request *request = &requests[rand_r(&client->seed) % request_count];
        if (reply_lines > 0)
            call_redis(client->redis, request->commands);
        if (client->postgres) {
            const char *const *values = (const char *const *)request->parameters;
            check(client->postgres,
                  PQexecPrepared(client->postgres, "request", 2, values, NULL, NULL, 0));
        }
        double after = now();
        client->latencies[client->done++] = (float)(after - before);
        before = after;
    }
    return NULL;
}

static void take_turn(Client *clients, int count, double seconds) {
    double start = now();
    turn_end = start + seconds;
    for (int i = 0; i < count; i++)
        if (pthread_create(&clients[i].thread, NULL, play, &clients[i]) != 0)
            errx(1, "could not start a thread");
    for (int i = 0; i < count; i++)
        pthread_join(clients[i].thread, NULL);
    printf("%f\n", now() - start);
    for (int i = 0; i < count; i++)
        for (int call = 0; call < clients[i].done; call++)
            printf("%.7f ", clients[i].latencies[call]);
    puts("");
    fflush(stdout);
}

int main(int argc, char **argv) {
    if (argc != 7)
        errx(2, "usage: native CLIENTS REQUESTS CONNINFO SQL REDIS_PORT REPLY_LINES");
    int count = atoi(argv[1]);
    const char *sql = argv[4];
    reply_lines = atoi(argv[6]);
    read_requests(argv[2]);

    Client *clients = calloc(count, sizeof(Client));
    if (!clients)
        err(1, "making clients");
    for (int i = 0; i < count; i++) {
        clients[i].seed = i;
        clients[i].postgres = *sql ? connect_to_postgres(argv[3], sql) : NULL;
        clients[i].redis = connect_to_redis(atoi(argv[5]));
    }
    for (char line[32]; fgets(line, sizeof line, stdin);)
        take_turn(clients, count, atof(line));
    free(clients);
    return 0;
}
