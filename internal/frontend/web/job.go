package web

import (
	"bytes"
	"cmp"
	"context"
	"net"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/fvbommel/sortorder"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	tasksPerPage   = 32
	maxServices    = 16
	maxReasons     = 16
	maxCommandText = 8 << 10
	maxLogFiles    = 64
	logTailBytes   = 64 << 10
	// logTimeout keeps a hung agent from delaying the rest of its job's page.
	logTimeout = 2 * time.Second
)

// jobOutline and jobDetail copy fields one by one, so that a new job field is never exposed by accident. Secrets, the
// environment and inputs are left out.
type jobOutline struct {
	ID          string    `json:"id"`
	Name        string    `json:"name"`
	State       string    `json:"state"`
	Reason      string    `json:"reason"`
	Team        string    `json:"team"`
	Owner       string    `json:"owner"`
	Tier        string    `json:"tier"`
	Priority    string    `json:"priority"`
	GPUs        int       `json:"gpus"`
	Nodes       int       `json:"nodes"`
	SubmittedMs int64     `json:"submitted_ms"`
	StartedMs   int64     `json:"started_ms"`
	EndedMs     int64     `json:"ended_ms"`
	Services    []service `json:"services"`
	// Position and Why are set only for a queued job.
	Position uint32   `json:"position"`
	Why      []string `json:"why"`
}

type service struct {
	Name    string `json:"name"`
	Node    string `json:"node"`
	Address string `json:"address"`
	Failure string `json:"failure"`
	// URL is set if a browser can open it now.
	URL string `json:"url"`
}

func outlineJob(job *pb.Job) jobOutline {
	spec, status := job.GetSpec(), job.GetStatus()
	o := jobOutline{
		ID: spec.GetId(), Name: clip(spec.GetDisplayName(), maxTextBytes), State: status.GetState().Word(),
		Reason: status.GetReason(), Team: spec.GetTeam(), Owner: job.GetOwner(),
		Tier: spec.GetTier().Word(), Priority: spec.GetPriority().Word(), GPUs: spec.GetResources().GPUs(),
		Nodes:       cmp.Or(len(job.GetTasks()), int(spec.GetResources().GetInstanceCount())),
		SubmittedMs: status.GetSubmittedUnixMs(), StartedMs: status.GetStartedUnixMs(),
		EndedMs: status.GetEndedUnixMs(), Services: []service{}, Why: []string{},
	}
	for _, task := range job.GetTasks() {
		for _, s := range lists.First(task.GetStatus().GetServices(), maxServices-len(o.Services)) {
			shown := service{Name: s.GetName(), Node: task.GetNode(), Address: s.GetAddress(), Failure: s.GetFailure()}
			if s.GetFailure() == "" && s.GetType() != "ssh" &&
				task.GetStatus().GetState() < pb.TaskState_TASK_STATE_EXITED {
				shown.URL = serviceURL(s.GetAddress())
			}
			o.Services = append(o.Services, shown)
		}
	}
	return o
}

// serviceURL returns "" unless the address, which an agent reported, is exactly a host and a port.
func serviceURL(address string) string {
	parsed, err := url.Parse("http://" + address + "/")
	if _, _, notHostPort := net.SplitHostPort(address); err != nil || notHostPort != nil || parsed.Host != address {
		return ""
	}
	return parsed.String()
}

func (c *caller) explain(ctx context.Context, job *jobOutline) error {
	resp, err := c.Do(ctx, ops.ExplainJob(job.ID))
	why := resp.GetJobs().GetExplanation()
	job.Position = why.GetPosition()
	job.Why = lists.Map(lists.First(why.GetReasons(), maxReasons), (*pb.JobExplanation_Reason).GetMessage)
	return err
}

type jobDetail struct {
	jobOutline
	Experiment  string     `json:"experiment"`
	Description string     `json:"description"`
	Command     string     `json:"command"`
	Attempt     uint32     `json:"attempt"`
	Tasks       page[task] `json:"tasks"`
	History     []attempt  `json:"history"`
	Log         *logTail   `json:"log"`
}

type task struct {
	Node     string   `json:"node"`
	State    string   `json:"state"`
	GPUs     []uint32 `json:"gpus"`
	ExitCode int32    `json:"exit_code"`
	Note     string   `json:"note"`
}

type attempt struct {
	Number  uint32   `json:"number"`
	Nodes   []string `json:"nodes"`
	Count   int      `json:"count"`
	Reason  string   `json:"reason"`
	EndedMs int64    `json:"ended_ms"`
}

func jobView(ctx context.Context, c *caller, query url.Values) (any, error) {
	resp, err := c.Do(ctx, ops.GetJob(&pb.GetJob{Id: query.Get("id")}))
	if err != nil {
		return nil, err
	}
	job := resp.GetJobs().GetJob()
	spec := job.GetSpec()
	detail := jobDetail{
		jobOutline: outlineJob(job), Experiment: clip(spec.GetExperimentName(), maxTextBytes),
		Description: clip(spec.GetDescription(), maxCommandText),
		Command:     clip(spec.GetCommand(), maxCommandText), Attempt: job.GetStatus().GetAttempt(),
		Tasks: convertPage(pageOf(job.GetTasks(), query, "tasks", tasksPerPage), func(t *pb.Task) task {
			status := t.GetStatus()
			note := strings.Trim(status.GetFailure()+"; "+status.GetStorageNote(), "; ")
			gpus := append([]uint32{}, t.GetGpus()...)
			return task{t.GetNode(), status.GetState().Word(), gpus, status.GetExitCode(), note}
		}),
		History: lists.Map(job.GetHistory(), func(a *pb.JobAttempt) attempt {
			nodes := lists.First(a.GetNodes(), maxNamedHosts)
			return attempt{a.GetNumber(), nodes, len(a.GetNodes()), a.GetReason(), a.GetEndedUnixMs()}
		}),
	}
	slices.Reverse(detail.History)
	if tasks := job.GetTasks(); len(tasks) > 0 {
		detail.Log = &logTail{
			Node: cmp.Or(query.Get("node"), tasks[0].GetNode()), File: query.Get("log"), Files: []string{},
		}
		if err := detail.Log.fetch(ctx, c, job); err != nil {
			detail.Log.Error = err.Error()
		}
	}
	if job.GetStatus().GetState() == pb.JobState_JOB_STATE_QUEUED {
		err = c.explain(ctx, &detail.jobOutline)
	}
	return detail, err
}

// logTail is the end of one log file in a node's user_logs folder, and the names of the Files there.
type logTail struct {
	Node  string   `json:"node"`
	Files []string `json:"files"`
	File  string   `json:"file"`
	Text  string   `json:"text"`
	Bytes int64    `json:"bytes"`
	Cut   bool     `json:"cut"`
	Error string   `json:"error"`
}

func (l *logTail) fetch(ctx context.Context, c *caller, job *pb.Job) error {
	if c.stale != "" {
		return pb.Errorf(pb.Code_CODE_NO_QUORUM, "logs need a quorum")
	}
	ctx, cancel := context.WithTimeout(ctx, logTimeout)
	defer cancel()
	ask := func(query *pb.FileQuery) (*pb.FileAnswer, error) {
		query.Job, query.Serial, query.Node = job.GetSpec().GetId(), job.GetSerial(), l.Node
		return c.QueryFiles(ctx, query)
	}
	listed, err := ask(&pb.FileQuery{
		Path: []byte(workspace.UserLogsDir), Query: &pb.FileQuery_List{List: &pb.ListFiles{}},
	})
	files := slices.Clone(listed.GetFiles())
	if err != nil || len(files) == 0 {
		return err
	}
	nameOf := func(file *pb.FileInfo) string { return escape(path.Base(string(file.GetPath()))) }
	ofRank := func(file *pb.FileInfo) bool {
		rank, _ := workspace.RankOfLog(string(file.GetPath()))
		return rank != workspace.NoRank
	}
	slices.SortFunc(files, func(a, b *pb.FileInfo) int {
		return cmp.Or(trueFirst(ofRank(a), ofRank(b)),
			sortorder.NaturalCompare(string(a.GetPath()), string(b.GetPath())))
	})
	file := files[max(0, slices.IndexFunc(files, func(f *pb.FileInfo) bool { return nameOf(f) == l.File }))]
	l.Files, l.File, l.Bytes = lists.Map(lists.First(files, maxLogFiles), nameOf), nameOf(file), file.GetSize()
	read := &pb.ReadFile{Offset: max(0, l.Bytes-logTailBytes), Length: logTailBytes}
	tail, err := ask(&pb.FileQuery{Path: file.GetPath(), Query: &pb.FileQuery_Read{Read: read}})
	data := lists.First(tail.GetData(), logTailBytes)
	if l.Cut = read.GetOffset() > 0; l.Cut { // begin with a whole line, if there is one
		data = data[bytes.IndexByte(bytes.TrimSuffix(data, []byte("\n")), '\n')+1:]
	}
	l.Text = string(data)
	return err
}
