#pragma once

#include "task_arena.h"
