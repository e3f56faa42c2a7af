/* For PostgreSQL builds made against a glibc older than 2.26, which merged this header into locale.h. */
#include <locale.h>
