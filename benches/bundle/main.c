// Each program is about 100 MB, nearly all of it Burn. So the archive has one, which acts as the
// program whose name it is called by.

#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>

typedef int Main(int, char **);
Main main_of_burn_compress, main_of_suite, main_of_codecs, main_of_linear, main_of_step, main_of_mnist;

int main(int count, char **arguments) {
    const struct { const char *name; Main *main; } programs[] = {
        {"unit", main_of_burn_compress}, {"suite", main_of_suite}, {"codecs", main_of_codecs},
        {"linear", main_of_linear},      {"step", main_of_step},   {"mnist", main_of_mnist},
    };
    for (size_t index = 0; index < sizeof programs / sizeof *programs; index++)
        if (strcmp(basename(arguments[0]), programs[index].name) == 0) return programs[index].main(count, arguments);
    fputs("Start run.sh, or one of the links beside this program.\n", stderr);
    return 2;
}
