/* Gives the name "twice.test" two loopback addresses. No name goes to a resolver. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <string.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    struct addrinfo numeric = *hints;
    numeric.ai_flags |= AI_NUMERICHOST;
    if (!name || strcmp(name, "twice.test") != 0)
        return real(name, service, &numeric, found);
    int error = real("127.0.0.2", service, &numeric, found);
    return error ? error : real("127.0.0.1", service, &numeric, &(*found)->ai_next);
}
