// The logger that plugins are given. It takes a variable number of arguments.
#include <stdarg.h>
#include <stdio.h>

void (*oxccl_plugin_log_sink)(int level, const char* text);

void oxccl_plugin_log(int level, unsigned long subsystems, const char* file, int line, const char* format, ...) {
  (void)subsystems, (void)file, (void)line;
  char text[1024] = "";
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  oxccl_plugin_log_sink(level, text);
}
