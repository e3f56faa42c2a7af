/*
 * Preloaded ahead of libfaketime, to keep select() from it.
 *
 * libfaketime stops faking while a thread is inside select(). PostgreSQL 15's postmaster forks its
 * workers from signal handlers that interrupt that call, so they would keep the real clock for good.
 */
#include <sys/select.h>

extern int __select(int, fd_set *, fd_set *, fd_set *, struct timeval *);

int select(int count, fd_set *read, fd_set *write, fd_set *except, struct timeval *timeout) {
    return __select(count, read, write, except, timeout);
}
