package jobs

import (
	"fmt"
	"strconv"
	"strings"
)

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// some names the first few of a list.
func some(names []string) string {
	const most = 5
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " and " + names[last]
	}
	return strings.Join(names, "")
}

func bytesText(n int64) string {
	if n >= 10<<30 || (n > 0 && n%(1<<30) == 0) {
		return fmt.Sprint(n>>30, " GiB")
	}
	return fmt.Sprint((n+1<<20-1)>>20, " MiB")
}

func seconds(millis int64) string {
	return strconv.FormatFloat(float64(millis)/1000, 'f', -1, 64) + " s"
}

// brief keeps a reason short enough to be stored with each attempt.
func brief(text string) string {
	const most = 1000
	if len(text) > most {
		return strings.ToValidUTF8(text[:most], "") + "..."
	}
	return text
}

// String is such as "2 nodes with 8 GPUs and 16 CPUs each".
func (s shape) String() string {
	var parts []string
	if s.nodes > 0 && s.each.gpus > 0 {
		parts = append(parts, count(s.each.gpus, "GPU"))
	}
	if s.each.cpus > 0 {
		parts = append(parts, count(int(s.each.cpus), "CPU"))
	}
	if s.each.memory > 0 {
		parts = append(parts, bytesText(s.each.memory)+" of memory")
	}
	text := count(s.nodes, "node")
	if s.nodes == 0 {
		text = count(s.total, "GPU") + " on any nodes"
	}
	if len(parts) > 0 {
		if text += " with " + some(parts); s.nodes != 1 {
			text += " each"
		}
	}
	if s.labels.Value() != "" {
		text += ", labelled " + s.labels.Value()
	}
	return text
}
