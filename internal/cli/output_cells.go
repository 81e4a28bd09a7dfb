package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// elapsed writes a time to a tenth of a second, or from a minute on to a second.
func elapsed(millis int64) string {
	d := time.Duration(millis) * time.Millisecond
	if d < time.Minute {
		return fmt.Sprintf("%.1fs", d.Seconds())
	}
	return d.Round(time.Second).String()
}

func age(unixMillis int64) string { return elapsed(max(time.Now().UnixMilli()-unixMillis, 0)) }

func date(unixMillis int64) string {
	if unixMillis == 0 {
		return ""
	}
	return time.UnixMilli(unixMillis).Format("2006-01-02 15:04:05 MST")
}

func pairs(values map[string]string) string {
	var all []string
	for _, key := range slices.Sorted(maps.Keys(values)) {
		all = append(all, key+"="+values[key])
	}
	return strings.Join(all, ",")
}

// few is a cell for a list that may be long; --json has all of it.
func few(names []string) string {
	const most = 4
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ","), len(names)-most)
	}
	return cmp.Or(strings.Join(names, ","), "-")
}

// quoted names a key or value in a message, cut short if it is long.
func quoted[T string | []byte](text T) string {
	const most = 80
	if len(text) > most {
		return fmt.Sprintf("%q... (%d bytes)", text[:most], len(text))
	}
	return fmt.Sprintf("%q", text)
}
