package clikit

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Elapsed writes a time to a tenth of a second, or from a minute on to a second.
func Elapsed(millis int64) string {
	d := time.Duration(millis) * time.Millisecond
	if d < time.Minute {
		return fmt.Sprintf("%.1fs", d.Seconds())
	}
	return d.Round(time.Second).String()
}

func Age(unixMillis int64) string { return Elapsed(max(time.Now().UnixMilli()-unixMillis, 0)) }

func Date(unixMillis int64) string {
	if unixMillis == 0 {
		return ""
	}
	return time.UnixMilli(unixMillis).Format("2006-01-02 15:04:05 MST")
}

func Pairs(values map[string]string) string {
	var all []string
	for _, key := range slices.Sorted(maps.Keys(values)) {
		all = append(all, key+"="+values[key])
	}
	return strings.Join(all, ",")
}

// Few shortens a list for a table cell. --json shows the whole list.
func Few(names []string) string {
	const most = 4
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ","), len(names)-most)
	}
	return cmp.Or(strings.Join(names, ","), "-")
}

// Quoted names a key or value in a message, cut short if it is long.
func Quoted[T string | []byte](text T) string {
	const most = 80
	if len(text) > most {
		return fmt.Sprintf("%q... (%d bytes)", text[:most], len(text))
	}
	return fmt.Sprintf("%q", text)
}

// MemberName stands in for the name of a member that etcd's API added, until that starts.
func MemberName(member *pb.Member) string {
	return cmp.Or(member.GetName(), fmt.Sprintf("%016x", member.GetId()))
}
