// Runs the few PTX instructions that a copying kernel needs, one thread after another. Any other
// instruction aborts, as does a misaligned address or one that the GPU cannot reach.
enum opcode { MOVE, MAD, MULTIPLY, ADD, AND, OR, LEFT, RIGHT, AT_LEAST, EQUALS, LOAD, STORE, BRANCH, RETURN };
// Operands are places in `values`. `size` is the bytes of a load or store.
struct instruction { enum opcode opcode; int guard, size, operands[4]; };
// Registers, parameters, numbers and labels all have a name and a value.
struct module { struct instruction code[128]; char names[128][24]; uint64_t values[128]; int count, named; };
struct launch { struct module *module; uint64_t table, count; unsigned blocks, threads; };

// While this is set, a kernel stores no single bytes.
_Atomic long spy_miscompiles;

static int place_of(struct module *module, const char *name) {
  int at = 0;
  while (at < module->named && strcmp(module->names[at], name)) at++;
  if (at == module->named) strcpy(module->names[module->named++], name), module->values[at] = strtoull(name, 0, 10);
  return at;
}

static struct module *parse(const char *text) {
  static const struct { const char *name; enum opcode opcode; int size; } known[] = {
      {"ld.param.u64", MOVE}, {"mov.u32", MOVE}, {"mov.u64", MOVE}, {"cvt.u64.u32", MOVE}, {"mad.lo.u32", MAD},
      {"mad.lo.u64", MAD}, {"mul.wide.u32", MULTIPLY}, {"add.u64", ADD}, {"and.b64", AND}, {"or.b64", OR},
      {"shl.b64", LEFT}, {"shr.u64", RIGHT}, {"setp.ge.u64", AT_LEAST}, {"setp.eq.u64", EQUALS},
      {"ld.global.u8", LOAD, 1}, {"ld.global.u32", LOAD, 4}, {"ld.global.u64", LOAD, 8}, {"ld.global.v2.u64", LOAD, 16},
      {"st.global.u8", STORE, 1}, {"st.global.u32", STORE, 4}, {"st.global.v2.u64", STORE, 16},
      {"bra", BRANCH}, {"ret", RETURN}, {NULL}};
  struct module *module = calloc(1, sizeof *module);
  char *copy = strdup(text), *lines, *words;
  // Place 0 holds the number 0, and so is every operand that is left out.
  place_of(module, "0");
  for (char *line = strtok_r(copy, "\n", &lines); line; line = strtok_r(NULL, "\n", &lines)) {
    const char *between = " ,;[]{}+";
    char *word = strtok_r(line, between, &words);
    if (!word || strchr("/.", *word)) continue;
    if (strchr(word, ':')) {
      *strchr(word, ':') = 0, module->values[place_of(module, word)] = module->count;
      continue;
    }
    struct instruction *next = &module->code[module->count++];
    if (*word == '@') next->guard = place_of(module, word + 1), word = strtok_r(NULL, between, &words);
    int at = 0;
    while (strcmp(known[at].name, word)) CHECK(known[++at].name);
    next->opcode = known[at].opcode, next->size = known[at].size;
    for (at = 0; (word = strtok_r(NULL, between, &words)); at++) next->operands[at] = place_of(module, word);
  }
  return free(copy), module;
}

// `recent` spares most searches of the allocations.
static char *reach(struct block recent[4], uint64_t address, int size) {
  int at = 0;
  while (at < 4 && address - recent[at].start >= recent[at].len) at++;
  if (at == 4) memmove(recent + 1, recent, 3 * sizeof *recent), recent[at = 0] = find(address);
  CHECK(recent[at].kind == PINNED || (recent[at].kind && recent[at].gpu == current_gpu()));
  CHECK(address % size == 0 && address + size <= recent[at].start + recent[at].len);
  return recent[at].real + (address - recent[at].start);
}

static void run_thread(struct module *module, uint64_t *values, struct block recent[4]) {
  for (struct instruction *next = module->code;;) {
    struct instruction *it = next++;
    if (it->guard && !values[it->guard]) continue;
    uint64_t *a = &values[it->operands[0]], b = values[it->operands[1]], c = values[it->operands[2]];
    uint64_t pair[2] = {b, c};
    switch (it->opcode) {
      case MOVE: *a = b; break;
      case MAD: *a = b * c + values[it->operands[3]]; break;
      case MULTIPLY: *a = b * c; break;
      case ADD: *a = b + c; break;
      case AND: *a = b & c; break;
      case OR: *a = b | c; break;
      case LEFT: *a = b << c; break;
      case RIGHT: *a = b >> c; break;
      case AT_LEAST: *a = b >= c; break;
      case EQUALS: *a = b == c; break;
      case LOAD:
        pair[0] = 0, memcpy(pair, reach(recent, it->size == 16 ? c : b + c, it->size), it->size), *a = pair[0];
        if (it->size == 16) values[it->operands[1]] = pair[1];
        break;
      case STORE: if (it->size > 1 || !spy_miscompiles) memcpy(reach(recent, *a, it->size), pair, it->size); break;
      case BRANCH: next = &module->code[*a]; break;
      case RETURN: return;
    }
  }
}

static void run_kernel(void *argument) {
  struct launch *launch = argument;
  struct module *module = launch->module;
  struct block recent[4] = {0};
  uint64_t values[128];
  memcpy(values, module->values, sizeof values);
  uint64_t *block = &values[place_of(module, "%ctaid.x")], *thread = &values[place_of(module, "%tid.x")];
  values[place_of(module, "table")] = launch->table, values[place_of(module, "count")] = launch->count;
  values[place_of(module, "%nctaid.x")] = launch->blocks, values[place_of(module, "%ntid.x")] = launch->threads;
  for (*block = 0; *block < launch->blocks; ++*block)
    for (*thread = 0; *thread < launch->threads; ++*thread) run_thread(module, values, recent);
  free(launch);
}
