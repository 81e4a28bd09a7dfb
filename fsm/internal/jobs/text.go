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

// joinNames lists the first few names, and counts the rest.
func joinNames(names []string) string {
	const limit = 5
	if len(names) > limit {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:limit], ", "), len(names)-limit)
	}
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " and " + names[last]
	}
	return strings.Join(names, "")
}

// describeOthers lists jobs in text about j, which all of j's team may read. So it names only that team's jobs, and
// just counts the rest.
func (j *job) describeOthers(others []*job) string {
	var names []string
	for _, other := range others {
		if other.teamKey == j.teamKey {
			names = append(names, other.id())
		}
	}
	otherTeams := "a job of another team"
	switch n := len(others) - len(names); {
	case n == 0:
		return joinNames(names)
	case n > 1:
		otherTeams = fmt.Sprint(n, " jobs of other teams")
	}
	if len(names) == 0 {
		return otherTeams
	}
	return joinNames(names) + ", and " + otherTeams
}

// evictedFor returns the reason for an eviction. Like describeOthers, it names no other team's job.
func (j *job) evictedFor(claimant *job) string {
	tier := claimant.Spec.GetTier().Word()
	if claimant.teamKey != j.teamKey {
		return fmt.Sprintf("evicted for a %s job of another team", tier)
	}
	return fmt.Sprintf("evicted for %s job %s", tier, claimant.id())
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

// truncateReason keeps a reason short enough to be stored with each attempt.
func truncateReason(text string) string {
	const limit = 1000
	if len(text) > limit {
		return strings.ToValidUTF8(text[:limit], "") + "..."
	}
	return text
}

// String returns text such as "2 nodes with 8 GPUs and 16 CPUs each".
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
		if text += " with " + joinNames(parts); s.nodes != 1 {
			text += " each"
		}
	}
	if s.labels.Value() != "" {
		text += ", labelled " + s.labels.Value()
	}
	return text
}
