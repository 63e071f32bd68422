# Reads the benchmark's output, then prints the performance page with the new rows in its tables.
# A comment above each table names its cases. A table changes only if all of them ran.
FNR == NR {
  if ($1 == "test") { name = $2; sub(/.*::/, "", name) }
  if ($1 == "|") rows[name] = rows[name] $0 "\n"
  next
}
/^<!-- / {
  fresh = ""
  for (field = 2; field < NF && $field in rows; field++) fresh = fresh rows[$field]
  replacing = field == NF
  line = 0
}
/^\|/ && replacing {
  if (++line == 3) printf "%s", fresh
  if (line >= 3) next
}
{ print }
