// llama.cpp prints its results from a logging thread, and does not wait for that at exit.
struct common_log;
common_log* common_log_main();
void common_log_pause(common_log* log);

[[gnu::destructor]] static void finish_log() { common_log_pause(common_log_main()); }
